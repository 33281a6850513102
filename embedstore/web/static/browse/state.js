// What the parts of the browsing page share: the questions, the list of images on show, and word of what has changed.
import {about, displayNames} from "../common.js";

// Each has a `name`, a `title`, the `column` of its answers, and the `names` of its classes by id.
export const questions = about.questions.map(({name, title, column, classes}) => {
  return {name, title, column, names: displayNames(classes), hasClasses: classes.length > 0};
});

export const page = {
  list: null,  // an ImageList, or null while one is loading or after that has failed
  viewedList: null,  // the list in the viewer: that one, or one of a single image that a link has named
  usedLabels: new Set(),  // without classes, the labels to offer
};

// The events are:
//   address    the address has changed
//   list       `page.list` is another one
//   cards      more of its cards have loaded
//   cut        the line has moved
//   selection  other images are selected
//   answers    some cards have other answers, or a label on its way
//   saved      the store's labels have changed
const events = new EventTarget();

export function emit(name) {
  events.dispatchEvent(new Event(name));
}

export function on(names, listener) {
  for (const name of names) events.addEventListener(name, () => listener());
}
