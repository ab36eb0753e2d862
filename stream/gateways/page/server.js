// Keeps the list of models, the workers' load and the token's form in step with the server.

import { $, because, element, fill, notify, write } from "./dom.js";
import { TokenError, hasToken, status, useToken } from "./gateway.js";
import { showSettings } from "./settings.js";

const INTERVAL = 1000; // milliseconds

let models = [];

/** `changed` is called after each answer. */
export function watchServer(changed) {
  $("model").onchange = showChosen;
  $("login").onsubmit = (event) => {
    event.preventDefault();
    useToken($("token").value.trim());
    notify($("refusal"), "");
    poll();
  };
  let timer;
  async function poll() {
    const again = await refresh();
    changed();
    clearTimeout(timer);
    if (again) timer = setTimeout(poll, INTERVAL);
  }
  poll();
}

/** Returns whether to ask again. A wrong token is not sent twice, since each refusal is logged. */
async function refresh() {
  try {
    const server = await status();
    models = server.models;
    showModels();
    $("workers").replaceChildren(...server.workers.map(worker));
    notify($("outage"), !server.workers.length && "The gateway finds no workers.");
    if ($("login").contains(document.activeElement)) $("model").focus();
    $("login").hidden = true;
    return true;
  } catch (error) {
    const locked = error instanceof TokenError;
    $("workers").replaceChildren();
    $("login").hidden = !locked;
    notify($("outage"), (!locked || hasToken()) && because("Not connected", error.message));
    if (locked && document.activeElement === document.body) $("token").focus();
    return !locked;
  }
}

/** The chosen model stays chosen if it goes, so that no other is ever run in its place. */
function showModels() {
  const list = $("model"), names = models.map(({ name }) => name);
  for (const name of names) {
    if (![...list.options].some(({ value }) => value === name)) list.add(new Option(name, name));
  }
  for (const option of [...list.options]) {
    if (names.includes(option.value)) write(option, option.value);
    else if (option.selected) write(option, `${option.value} (not served)`);
    else option.remove();
  }
  showChosen();
}

function showChosen() {
  const model = models.find(({ name }) => name === $("model").value);
  if (model) showSettings(model);
}

function worker({ address, slots, free, used, load }) {
  const meter = element("div", { className: "bar", role: "meter", ariaLabel: "Load" });
  fill(meter, Math.max(used, 1 - free / slots));
  meter.classList.toggle("strained", meter.ariaValueNow > 80 || load?.behind > 0);
  const name = element("span", {}, address.replace("tcp://", ""));
  const share = element("strong", {}, `${meter.ariaValueNow}% full`);
  const streams = `${(slots - free).toLocaleString("en")} stream${slots - free === 1 ? "" : "s"}`;
  const late = load?.behind ? `, ${load.behind} behind` : "";
  const detail = element("span", { className: "faint" }, streams, late);
  return element("li", {}, element("div", { className: "row" }, name, share), meter, detail);
}
