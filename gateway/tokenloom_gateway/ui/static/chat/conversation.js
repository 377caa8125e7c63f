// A chat as plain data. The screen, the request and the saved chat are all made from it.
//
//   chat      { id, owner, model, settings, draft, exchanges, firstSent }
//   exchange  { question, answer }; those before `firstSent` are left out of requests
//   question  { text, images }, as is the draft; an image is a Blob
//   answer    see answer.js

import { newId } from "../saved/database.js";
import { dataUrlOf } from "./images.js";

export const noQuestion = () => ({ text: "", images: [] });
export const isEmpty = ({ text, images }) => !text.trim() && !images.length;
export const isBlank = (chat) => !chat.exchanges.length && isEmpty(chat.draft);

export function newChat(owner, { model = "", settings = {}, draft = noQuestion() }) {
  return { id: newId(), owner, model, settings: { ...settings }, draft, exchanges: [], firstSent: 0 };
}

/** The body that asks for the last exchange's answer. It is the same each time, as resuming demands. */
export async function requestBody({ exchanges, firstSent }) {
  const { model, system, seed, ...sampling } = exchanges.at(-1).answer.request;
  const messages = system ? [{ role: "system", content: system }] : [];
  for (const { question, answer } of exchanges.slice(firstSent)) {
    messages.push({ role: "user", content: await contentOf(question) });
    messages.push({ role: "assistant", content: answer.content, reasoning_content: answer.reasoning || undefined });
  }
  messages.pop();
  const fields = { model, messages, ...sampling, stream: true, stream_options: { include_usage: true } };
  // Half of a surrogate pair is no text, and the gateway would refuse the chat for good.
  const body = JSON.stringify(fields, (_, value) => (typeof value === "string" ? value.toWellFormed() : value));
  return seed ? `{"seed":${seed},${body.slice(1)}` : body; // its digits, which a number would round
}

async function contentOf({ text, images }) {
  if (!images.length) return text;
  const urls = await Promise.all(images.map(dataUrlOf));
  return [...urls.map((url) => ({ type: "image_url", image_url: { url } })), ...(text ? [{ type: "text", text }] : [])];
}
