// A section of the sidebar for numbers or days: a histogram, and a field for each end of the range.
import {element} from "../common.js";
import {filtersOn, setFilters} from "./address.js";
import {readable} from "./format.js";

const OPERATORS = [">=", "<="];
const EARLIEST_DAY = "1000-01-01";  // A year that is still being typed is earlier.

export class RangeFacet {
  #isDays;
  #fields;  // for the two OPERATORS
  #span = [0, 0];  // the least and the greatest value, as numbers
  #bars = element("div", {className: "bars", ariaHidden: "true"});
  #axis = element("p", {className: "axis"});

  constructor(column, title, kind) {
    this.column = column;
    this.#isDays = kind === "days";
    const type = this.#isDays ? {type: "date", min: EARLIEST_DAY, max: "9999-12-31"} : {type: "number", step: "any"};
    this.#fields = ["from", "to"].map(end => {
      return element("input", {...type, placeholder: end, ariaLabel: `${title} ${end}`, onchange: () => this.#apply()});
    });
    const fields = element("div", {className: "ends"}, ...this.#fields);
    this.node = element("div", {className: "range"}, this.#bars, this.#axis, fields);
  }

  request() {
    return {column: this.column, find: "", limit: 1};
  }

  draw({min, max, bars}) {
    const tallest = Math.max(...bars);
    this.#bars.replaceChildren(...bars.map(count => {
      const bar = element("i");
      bar.style.height = count ? `max(2px, ${100 * count / tallest}%)` : 0;
      return bar;
    }));
    const ends = bars.length ? [min, max].map(readable) : ["No values."];
    this.#axis.replaceChildren(...ends.map(textContent => element("span", {textContent})));
    this.#span = [min, max].map(value => this.#toNumber(value));
    this.#shadeBars();
  }

  sync() {
    this.#ends().forEach((value, end) => {
      if (this.#fields[end].value !== value) this.#fields[end].value = value;
    });
    this.#shadeBars();
  }

  // Returns the two ends in the address, as text.
  #ends() {
    return OPERATORS.map(op => `${filtersOn(this.column).find(filter => filter.op === op)?.value ?? ""}`);
  }

  #apply() {
    if (!this.#fields.every(field => field.validity.valid)) return;
    const ends = OPERATORS.map((op, end) => ({op, value: this.#fields[end].value}));
    setFilters(this.column, OPERATORS, ends.filter(({value}) => value !== ""));
  }

  // Fades the bars that lie outside the chosen range.
  #shadeBars() {
    const [from, to] = this.#ends().map(value => this.#toNumber(value));  // NaN where there is no end
    const [least, greatest] = this.#span;
    const bars = [...this.#bars.children];
    const width = (greatest - least) / bars.length;
    bars.forEach((bar, place) => {
      bar.classList.toggle("outside", least + (place + 1) * width < from || least + place * width > to);
    });
  }

  #toNumber(text) {
    return this.#isDays ? Date.parse(text) : parseFloat(text);
  }
}
