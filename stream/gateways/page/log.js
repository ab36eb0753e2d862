// A list of timed rows that only grows, so that the reader's place and selection stay put.
// Any part of a row that has a time plays from there. The list is one stop for the Tab key.

import { clock, element } from "./dom.js";

const SLACK = 4; // pixels from the end that still count as the end

export class Log {
  #box;
  #list;
  #live;
  #count = 0;
  #cursor = null; // the part that the Tab key stops at

  /** A live log follows its end from the start. Any other waits until it is scrolled there. */
  constructor(box, live, playFrom) {
    [this.#box, this.#list, this.#live] = [box, box.querySelector("ol"), live];
    this.#list.replaceChildren();
    box.onclick = ({ target }) => {
      if (!target.dataset.start || (target.matches("span") && this.#selected())) return;
      this.#moveCursor(target).focus({ focusVisible: false });
      playFrom(Number(target.dataset.start));
    };
    box.onkeydown = (event) => this.#press(event, playFrom);
  }

  /** Adds a row for each new event, with the parts that `describe` gives. `more` may change the rest. */
  draw(events, describe, more = () => {}) {
    const { scrollTop, scrollHeight, clientHeight } = this.#box;
    const atEnd = scrollHeight - clientHeight - scrollTop < SLACK && (this.#live || scrollTop > 0);
    for (; this.#count < events.length; this.#count++) {
      const event = events[this.#count];
      this.#list.append(element("li", {}, times(event), ...describe(event)));
    }
    more();
    if (!this.#cursor && this.#count) this.#moveCursor(this.#list.querySelector("button"));
    if (atEnd && !this.#selected() && !this.#box.matches(":active")) {
      this.#box.scrollTop = this.#box.scrollHeight;
    }
  }

  /** Keeps up with playback, unless the reader has scrolled away from it. */
  follow(from, to) {
    const box = this.#box.getBoundingClientRect();
    const top = (part) => part.getBoundingClientRect().top - box.top;
    const visible = (part) => top(part) >= 0 && top(part) + part.offsetHeight <= box.height;
    if (visible(from) && !visible(to) && !this.#selected()) this.#box.scrollTop += top(to) - box.height / 4;
  }

  #selected() {
    const selection = getSelection();
    return !selection.isCollapsed && selection.containsNode(this.#box, true);
  }

  #moveCursor(part) {
    if (this.#cursor) this.#cursor.tabIndex = -1;
    part.tabIndex = 0;
    return (this.#cursor = part);
  }

  #press(event, playFrom) {
    const { target, key } = event, row = target.closest("li");
    if (!row || event.shiftKey || event.altKey || event.ctrlKey || event.metaKey) return;
    const partsOf = (each) => [...(each?.querySelectorAll("[data-start]") ?? [])];
    const near = [row.previousSibling, row, row.nextSibling].flatMap(partsOf);
    const moves = {
      ArrowLeft: near[near.indexOf(target) - 1],
      ArrowRight: near[near.indexOf(target) + 1],
      ArrowUp: row.previousSibling?.firstChild,
      ArrowDown: row.nextSibling?.firstChild,
      Home: this.#list.firstChild.firstChild,
      End: this.#list.lastChild.firstChild,
    };
    if (key === "Enter" || key === " ") {
      playFrom(Number(target.dataset.start));
    } else if (moves[key]) {
      this.#moveCursor(moves[key]).focus();
    } else {
      return;
    }
    event.preventDefault();
  }
}

export function playable(part, start) {
  part.dataset.start = start;
  return part;
}

function times({ start, end }) {
  const span = end === undefined ? clock(start) : `${clock(start)} – ${clock(end)}`;
  return playable(element("button", { className: "time", tabIndex: -1 }, span), start);
}
