// node with_ai_sdk.js ROUTE URL KEY MODEL RESULT QUESTION...
// Holds the conversation twice: whole, then streamed. The tool gives RESULT.
import { createAnthropic } from "@ai-sdk/anthropic";
import { createOpenAI } from "@ai-sdk/openai";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const [route, url, apiKey, name, result, ...questions] = process.argv.slice(2);
const where = { baseURL: `${url}/v1`, apiKey };
const settings = {
  chat: { model: createOpenAI(where).chat(name) },
  messages: { model: createAnthropic(where)(name) },
  responses: { model: createOpenAI(where)(name) }, // it refers to its earlier answers by id
}[route];

const seen = { skus: [], answers: [] };
const lookup = tool({
  description: "Finds a product",
  inputSchema: z.object({ sku: z.number().int() }),
  execute: ({ sku }) => {
    seen.skus.push(sku);
    return result;
  },
});

for (const ask of [generateText, streamText]) {
  const messages = [];
  for (const content of questions) {
    messages.push({ role: "user", content });
    const reply = await ask({ ...settings, messages, tools: { lookup }, stopWhen: stepCountIs(3) });
    seen.answers.push(await reply.text);
    messages.push(...(await reply.responseMessages));
  }
}
console.log(JSON.stringify(seen));
