// The fields that set a recogniser's language and hotwords for a run.

import { $ } from "./dom.js";

const SEPARATOR = /[,;\t\n\uff0c\uff1b\u3001\u060c]/; // The last four are Chinese, Japanese and Arabic marks.
const NAMES = new Intl.DisplayNames("en", { type: "language" });

let listed = ""; // the JSON of the choices in the list of languages

const multilingual = ({ languages }) => languages.length > 1;

/** Shows the fields that a model takes. */
export function showSettings(model) {
  $("vocabulary").hidden = !model.hotwords;
  $("spoken").hidden = !multilingual(model);
  if (multilingual(model)) showLanguages(model);
}

/** Gives the `settings` of the `start` message. An empty field leaves the server's own setting alone. */
export function chosenSettings(model) {
  const hotwords = $("hotwords").value.split(SEPARATOR).map((phrase) => phrase.trim()).filter(Boolean);
  const language = $("language").value, settings = {};
  if (model.hotwords && hotwords.length) settings[`${model.recogniser}.hotwords`] = hotwords;
  if (multilingual(model) && language) settings[`${model.recogniser}.language`] = language;
  return settings;
}

function showLanguages({ languages, detects }) {
  const named = languages.map((code) => [NAMES.of(code), code]).sort(([a], [b]) => a.localeCompare(b));
  const choices = [...(detects ? [["Detect", ""]] : [["As served", ""], ["Detect", "auto"]]), ...named];
  if (listed === JSON.stringify(choices)) return; // A list that is open would lose its place.
  listed = JSON.stringify(choices);
  const list = $("language"), chosen = list.value;
  list.replaceChildren(...choices.map(([name, code]) => new Option(name, code, false, code === chosen)));
}
