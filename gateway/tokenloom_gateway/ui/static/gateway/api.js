// The gateway's HTTP API. Every failure is a GatewayError whose message gives the cause.

import { apiKey } from "./key.js";

const GET_TIMEOUT_MS = 8000;
const QUOTED_CHARACTERS = 200;

export class GatewayError extends Error {
  /** Without a `code`, the failure is the network's or a proxy's, and `status` is the proxy's. */
  constructor(message, { code, param, status } = {}) {
    // The gateway's own words tell a program which header to send.
    if (code === "invalid_api_key") super("The gateway wants a valid API key.");
    else super(code ? `${message} (${code})` : message);
    Object.assign(this, { code, param, status });
  }
}

export async function get(path) {
  const response = await request(path, { signal: AbortSignal.timeout(GET_TIMEOUT_MS) });
  return response.json().catch(() => {
    throw new GatewayError(`The reply to ${path} is not JSON.`);
  });
}

export async function request(path, options) {
  const headers = { ...options.headers, ...(apiKey() && { "x-api-key": apiKey() }) };
  const response = await fetch(path, { ...options, headers, cache: "no-store" }).catch((error) => {
    const problem = error.name === "TimeoutError" ? "does not answer" : "cannot be reached";
    throw new GatewayError(`The gateway ${problem}.`);
  });
  if (!response.ok) throw await refusal(response);
  return response;
}

async function refusal(response) {
  const text = await response.text().catch(() => "");
  try {
    const { error } = JSON.parse(text);
    if (error.message) return new GatewayError(error.message, error);
  } catch {
    // It comes from a proxy, in some other shape.
  }
  const isPage = response.headers.get("content-type")?.includes("html");
  const detail = isPage || !text ? response.statusText : text.slice(0, QUOTED_CHARACTERS);
  return new GatewayError(`HTTP ${response.status} ${detail}`.trim() + ".", { status: response.status });
}
