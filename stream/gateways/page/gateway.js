// Asks the gateway what it serves. An error's message is a clause that gives the cause.

const TIMEOUT = 10_000; // milliseconds

// A token may hold a plus, which nobody means as a space.
const query = (location.hash || location.search).slice(1).replaceAll("+", "%2B");
let token = new URLSearchParams(query).get("token") ?? "";

export class TokenError extends Error {}

export function useToken(given) {
  token = given;
}

export const hasToken = () => Boolean(token);

function address(path) {
  const url = new URL(path, location.href);
  if (token) url.search = `token=${encodeURIComponent(token)}`;
  return url.href;
}

async function get(path) {
  const response = await fetch(address(path), { signal: AbortSignal.timeout(TIMEOUT) }).catch(() => {
    throw new Error("the gateway does not answer");
  });
  if (response.ok) return response;
  if (response.status === 401) {
    throw new TokenError(token ? "the gateway does not accept this token" : "the gateway needs its token");
  }
  const plain = response.headers.get("Content-Type")?.startsWith("text/plain"); // A proxy sends HTML.
  throw new Error(plain ? (await response.text()).trim() : `the gateway answers ${response.status}`);
}

/** Gives the `workers`, and the `models` that they run. The gateway also lists those that it once saw. */
export async function status() {
  const { models, workers } = await (await get("status")).json();
  const running = new Set(workers.flatMap((worker) => worker.models.map(({ name }) => name)));
  return { workers, models: models.filter(({ name }) => running.has(name)) };
}

/** A file may be dropped before any model is listed. It gets the first, as the list would have chosen. */
export async function servedModel(name) {
  const { models } = await status();
  const model = name ? models.find((each) => each.name === name) : models[0];
  if (model) return model;
  if (!models.length) await get("readyz");
  throw new Error(`the server no longer has the model ${name}`);
}

export const openSocket = () => new WebSocket(address("stream").replace("http", "ws"));

/** A browser hides why a WebSocket's handshake failed, so this asks over HTTP. */
export async function handshakeFailure() {
  try {
    await get("status");
    await get("readyz");
    return "the gateway answers, but takes no WebSocket: see its --allow-origin, and any proxy before it";
  } catch (error) {
    return error.message;
  }
}
