// Lets the user choose a question and then a label: one of its classes, or any text if it has none.
import {NONE, element, nameOf} from "../common.js";
import {columnTitle} from "./format.js";
import {page, questions} from "./state.js";
import {singleClick} from "./widgets.js";

const MAX_LISTED = 60;  // The others are found by typing.
const NUMBERED = 9;  // So many have a key.
const MAX_LABEL_LENGTH = 200;

function plain(text) {
  return text.normalize("NFD").replace(/[\u0300-\u036f]/g, "").toLowerCase();
}

export class ClassPicker {
  question = 0;  // its number
  #onPick;
  #hasKeys;
  #listed = [];  // the labels that have a button, in order
  #answers = null;  // those of the image that is being labelled, if it is one
  #tabs;
  #find = element("input", {maxLength: MAX_LABEL_LENGTH, autocomplete: "off"});
  #choices = element("div", {className: "choices"});
  #none = element("button", {textContent: "None of these"});

  // `onPick` is given the question's number and the label, which is null to clear it.
  constructor(container, onPick, {hasKeys = false} = {}) {
    this.#onPick = onPick;
    this.#hasKeys = hasKeys;
    this.#tabs = questions.map(({title}, number) => {
      return element("button", {textContent: columnTitle(title), onclick: () => this.#ask(number)});
    });
    this.#find.oninput = () => this.#draw();
    this.#none.onclick = singleClick(() => this.#pick(NONE));
    const clear = element("button", {textContent: "Clear label", onclick: singleClick(() => this.#pick(null))});
    const onsubmit = event => {
      event.preventDefault();
      if (this.#typed && this.#listed.length) this.#pick(this.#listed[0]);
    };
    container.className = "picker";
    container.append(
      element("div", {className: "tabs", hidden: questions.length < 2}, ...this.#tabs),
      element("form", {onsubmit}, this.#find),
      this.#choices,
      element("div", {className: "others"}, this.#none, clear),
    );
  }

  // Empties the search field, and lists the classes afresh.
  reset() {
    this.#find.value = "";
    this.#draw();
  }

  focus() {
    this.#find.focus();
  }

  // Highlights the label that the user has given an image.
  showAnswers(answers) {
    this.#answers = answers;
    const answer = answers?.[this.question];
    const isUsers = answer && answer.answered_by !== "model";
    this.#listed.forEach((label, place) => {
      this.#choices.children[place].classList.toggle("current", Boolean(isUsers) && answer.prediction === label);
    });
  }

  // Picks the label whose button shows that digit, if there is one.
  pickByKey(digit) {
    if (digit <= this.#listed.length) this.#pick(this.#listed[digit - 1]);
  }

  get #typed() {
    return this.#find.value.trim();
  }

  #ask(number) {
    this.question = number;
    this.reset();
  }

  #pick(label) {
    this.#onPick(this.question, label);
    if (this.#typed) this.reset();
  }

  // Returns the labels that fit what is typed. Enter takes the first, so a whole name comes before a part of one.
  #fitting({names, hasClasses}) {
    const labels = [...(hasClasses ? names.keys() : page.usedLabels)];
    if (!this.#typed) return labels;
    const typed = plain(this.#typed);
    const nameFor = label => plain(nameOf(label, names));
    const rank = label => (nameFor(label) !== typed) + !nameFor(label).startsWith(typed);
    const fitting = labels.filter(label => nameFor(label).includes(typed));
    fitting.sort((one, other) => rank(one) - rank(other));
    return hasClasses ? fitting : [...new Set([this.#typed, ...fitting])];
  }

  #draw() {
    const question = questions[this.question];
    const fitting = this.#fitting(question);
    this.#listed = fitting.slice(0, MAX_LISTED);
    const children = this.#listed.map((label, place) => {
      const button = element("button", {onclick: singleClick(() => this.#pick(label))}, nameOf(label, question.names));
      if (this.#hasKeys && place < NUMBERED) button.prepend(element("kbd", {ariaHidden: "true"}, place + 1));
      return button;
    });
    if (fitting.length > MAX_LISTED) children.push(element("p", {textContent: "Type to find the others."}));
    if (!fitting.length && this.#typed) children.push(element("p", {textContent: "No class is called that."}));
    this.#choices.replaceChildren(...children);

    this.#tabs.forEach((tab, number) => tab.ariaPressed = `${number === this.question}`);
    this.#find.placeholder = question.hasClasses ? "Find a class" : "Type a label";
    this.#find.ariaLabel = this.#find.placeholder;
    this.#none.hidden = !question.hasClasses;
    this.showAnswers(this.#answers);
  }
}
