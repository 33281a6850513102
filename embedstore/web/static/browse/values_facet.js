// A section of the sidebar whose values are ticked: the classes of a question, or the texts of a column.
import {element} from "../common.js";
import {filtersOn, setFilters} from "./address.js";
import {questions} from "./state.js";

const FIRST_LIMIT = 6;  // The values that are listed at first.
const FIRST_CLASS_LIMIT = 12;
const GROWTH = 5;  // "Show more" lists this many times as many.
const MAX_LIMIT = 1000;

export class ValuesFacet {
  #limit;
  #nameOf;
  #find;
  #list = element("div");
  #contains = element("button", {className: "quiet link", hidden: true});
  #more = element("button", {className: "quiet link", hidden: true});
  #rowsByValue = new Map();  // They are reused, so that new counts cost neither the focus nor a click under way.

  // `recount` is called when `request` has changed.
  constructor(column, title, nameOf, recount) {
    const question = questions.find(candidate => candidate.column === column);
    this.column = column;
    this.canContain = !question?.hasClasses;  // A filter would see the ids of classes, and not their names.
    this.#limit = question ? FIRST_CLASS_LIMIT : FIRST_LIMIT;
    this.#nameOf = nameOf;
    this.#find = element("input", {type: "search", placeholder: "Find", ariaLabel: `Find in ${title}`, hidden: true});
    this.#find.oninput = recount;
    this.#more.onclick = () => {
      this.#limit = Math.min(MAX_LIMIT, this.#limit * GROWTH);
      recount();
    };
    this.#contains.onclick = () => setFilters(column, ["contains"], [{op: "contains", value: this.#findText}]);
    this.node = element("div", {className: "values"}, this.#find, this.#list, this.#contains, this.#more);
  }

  request() {
    return {column: this.column, find: this.#findText, limit: this.#limit};
  }

  draw({values, more, empty}) {
    const listed = [...values];
    if ((empty && !this.#findText) || this.#ticked().includes(null)) listed.push([null, empty]);
    const rows = listed.map(([value, count]) => this.#row(value, count));
    if (!rows.length) rows.push(element("p", {textContent: this.#findText ? "Nothing is called that." : "No values."}));
    if (rows.length !== this.#list.children.length || rows.some((row, place) => row !== this.#list.children[place])) {
      const focused = document.activeElement;
      this.#list.replaceChildren(...rows);
      if (this.#list.contains(focused)) focused.focus();
    }

    if (more) this.#find.hidden = false;  // and it stays, so that the values do not jump
    this.#more.hidden = !more || this.#limit === MAX_LIMIT;
    this.#more.textContent = `Show more (${more.toLocaleString()})`;
    this.#contains.hidden = !this.canContain || !this.#findText || values.length + more < 2;
    this.#contains.textContent = `All that contain “${this.#findText}”`;
    this.sync();
  }

  sync() {
    const ticked = this.#ticked();
    for (const [value, row] of this.#rowsByValue) row.control.checked = ticked.includes(value);
  }

  get #findText() {
    return this.#find.value.trim();
  }

  #ticked() {
    return filtersOn(this.column).filter(filter => filter.op === "in").flatMap(filter => filter.value);
  }

  #tick(value, isTicked) {
    const values = this.#ticked().filter(other => other !== value);
    if (isTicked) values.push(value);
    setFilters(this.column, ["in"], values.length ? [{op: "in", value: values}] : []);
  }

  #row(value, count) {
    if (!this.#rowsByValue.has(value)) {
      const box = element("input", {type: "checkbox", onchange: () => this.#tick(value, box.checked)});
      const name = element("span", {textContent: this.#nameOf(value), title: this.#nameOf(value)});
      this.#rowsByValue.set(value, element("label", {}, box, name, element("small")));
    }
    const row = this.#rowsByValue.get(value);
    row.lastChild.textContent = count.toLocaleString();
    row.classList.toggle("faint", !count || value === null);
    return row;
  }
}
