// Prints an answer, and goes on at the next gateway if its stream breaks. A browser can run `chunks`.
//     node resume.mjs MODEL PROMPT URL...

const MAX_FAILURES = 20; // in a row

class Refusal extends Error {}

async function* chunks(gateways, body, key) {
  const headers = { "x-tokenloom-resumable": "true", authorization: `Bearer ${key}` };
  for (let attempt = 0, failures = 0; ; attempt++) {
    try {
      const url = `${gateways[attempt % gateways.length]}/v1/chat/completions`;
      const response = await fetch(url, { method: "POST", headers, body: JSON.stringify(body) });
      if (!response.ok) {
        const mayPass = response.status >= 500 || response.status === 429;
        throw new (mayPass ? Error : Refusal)(await response.text());
      }
      let data;
      for await (const line of lines(response)) {
        if (line.startsWith("data: ")) data = line.slice("data: ".length);
        if (!line.startsWith("id: ")) continue; // an event's last line
        if (data === "[DONE]") return;
        const chunk = JSON.parse(data);
        if (chunk.error) throw new Error(chunk.error.message);
        yield chunk;
        headers["last-event-id"] = line.slice("id: ".length);
        failures = 0;
      }
      throw new Error("the stream ended early");
    } catch (error) {
      if (error instanceof Refusal || ++failures === MAX_FAILURES) throw error;
      await new Promise((resolve) => setTimeout(resolve, 100 * (failures - 1)));
    }
  }
}

async function* lines(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let piece; !(piece = await reader.read()).done; ) {
    const whole = (unfinished + piece.value).split("\n");
    unfinished = whole.pop();
    yield* whole;
  }
}

const [model, prompt, ...gateways] = process.argv.slice(2);
const body = { model, messages: [{ role: "user", content: prompt }], stream: true };
for await (const chunk of chunks(gateways, body, process.env.OPENAI_API_KEY ?? "none")) {
  process.stdout.write(chunk.choices[0].delta.content ?? "");
}
