// Asks the gateway for its workers and models, for as long as the page is in view.

import { get } from "./api.js";

const POLL_MS = 1000;
const LOCKED_POLL_MS = 5000; // the gateway may come back with other keys, or with none

/** Returns a function that asks again at once. */
export function watchMesh(onState, onError) {
  let models = [];
  let modelsKnownFor = "";
  let timer;
  let latest = 0;

  async function read() {
    const { workers } = await get("mesh/workers");
    const ids = workers.map(({ id, state }) => `${id} ${state}`).join();
    // With no workers, this is the route that says whether the registry is the cause.
    if (!ids || ids !== modelsKnownFor) {
      models = (await get("v1/models")).data;
      modelsKnownFor = ids;
    }
    return { workers, models };
  }

  async function poll() {
    clearTimeout(timer);
    const turn = ++latest;
    if (document.hidden && turn > 1) return; // a tab that is reloaded unseen still resumes its answer
    const { state, error } = await read().then((state) => ({ state }), (error) => ({ error }));
    if (turn !== latest) return; // a later poll has taken over, perhaps with another key
    timer = setTimeout(poll, error?.code === "invalid_api_key" ? LOCKED_POLL_MS : POLL_MS);
    if (error) modelsKnownFor = "";
    if (error) onError(error);
    else onState(state);
  }

  document.addEventListener("visibilitychange", poll);
  poll();
  return () => {
    modelsKnownFor = ""; // another key may see other models
    poll();
  };
}
