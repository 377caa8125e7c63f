// What chat-ui's tgi endpoint does with one release of @huggingface/inference.
//   node chat_ui.js VERSION URL '[{"inputs": "...", "leaveAfter": 2}, ...]'
// The requests run at once, as a chat's title and first answer do. Prints what each one saw.
const [version, url, requests] = process.argv.slice(2);
const { textGenerationStream } = await import(`inference-${version}`);

const stop = ["</s>", "[INST]"];
const parameters = {
  temperature: 0,
  top_p: 1,
  top_k: 50,
  repetition_penalty: 1.2,
  max_new_tokens: 1024,
  stop,
  stop_sequences: stop,
  return_full_text: false,
};

async function ask({ inputs, leaveAfter, truncate }) {
  const seen = { tokens: [], final: null, error: null, firstAt: null, lastAt: null };
  const leaving = new AbortController();
  try {
    const request = { model: url, inputs, parameters: { ...parameters, truncate } };
    const options = { use_cache: false, signal: leaving.signal };
    for await (const event of textGenerationStream(request, options)) {
      seen.firstAt ??= Date.now();
      seen.lastAt = Date.now();
      if (event.generated_text !== null) seen.final = event.generated_text;
      else if (!event.token.special) seen.tokens.push(event.token.text);
      if (seen.tokens.length === leaveAfter) break;
    }
  } catch (error) {
    seen.error = error.message;
  }
  leaving.abort();
  return seen;
}

console.log(JSON.stringify(await Promise.all(JSON.parse(requests).map(ask))));
process.exit(); // 2.6.3 takes no signal, so only this closes a stream that was left
