// Small helpers for what is shown. Whatever comes from a user or the server stays text.

export const $ = (id) => document.getElementById(id);

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** Leaves equal text alone, so that it stays selected and a screen reader does not repeat it. */
export function write(target, text) {
  if (target.textContent !== text) target.textContent = text;
}

export function notify(notice, text) {
  notice.hidden = !text;
  write(notice, text || "");
}

/** Joins what happened and its cause, which may be a question. */
export const because = (outcome, cause) => `${outcome}: ${cause}`.replace(/(?<![.?])$/, ".");

/** A button with the `disabled` attribute would drop the keyboard's focus. */
export function enable(button, enabled) {
  button.ariaDisabled = !enabled;
}

/** A double click or a held key is one press, since a second Stop would give up results. */
export function onPress(button, action) {
  button.onclick = ({ detail }) => button.ariaDisabled === "true" || detail > 1 || action();
  button.onkeydown = ({ key, repeat }) => !(repeat && key === "Enter");
}

export function fill(bar, share) {
  bar.ariaValueNow = Math.round(100 * Math.min(Math.max(share, 0), 1));
  bar.style.setProperty("--share", `${bar.ariaValueNow}%`);
}

/** Spells a time as 1:02.5, or as 1:01:02.5 from an hour on. */
export function clock(seconds, decimals = 1) {
  const rounded = Number(seconds.toFixed(decimals)), minutes = Math.floor(rounded / 60);
  const padded = (number, digits) => (number < 10 ? "0" : "") + number.toFixed(digits);
  const head = minutes < 60 ? minutes : `${Math.floor(minutes / 60)}:${padded(minutes % 60, 0)}`;
  return `${head}:${padded(rounded % 60, decimals)}`;
}
