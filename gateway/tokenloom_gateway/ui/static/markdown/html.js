// A grammar for HTML and XML. The library's takes exponential time on a tag that is still open.

const inTag = [
  { type: "var", match: /^<[/!?]?[\w:.-]+|[/?]?>$/g },
  { type: "str", match: /"[^"]*"?|'[^']*'?/g },
];

export default [
  { type: "cmnt", match: /<!--[^]*?(-->|$)/g },
  { sub: "js", match: /(?<=<script\b[^<>]*>)(?!<\/script)[^]+?(?=<\/script|$)/gi },
  { sub: "css", match: /(?<=<style\b[^<>]*>)(?!<\/style)[^]+?(?=<\/style|$)/gi },
  { sub: inTag, match: /<[/!?]?[a-z][^<>]*>?/gi },
];
