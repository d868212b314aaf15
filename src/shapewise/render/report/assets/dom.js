// Making elements. Children are nodes or plain text, so nothing from a model is ever read as markup.

const byId = (id) => document.getElementById(id);

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (value !== null) element.setAttribute(name, value);
  }
  element.append(...children.filter((child) => child !== null));
  return element;
}

function html(tag, attributes = {}, ...children) {
  return filled(document.createElement(tag), attributes, children);
}

function svg(tag, attributes = {}, ...children) {
  return filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

function button(label, click, attributes = {}) {
  return html("button", { type: "button", click, ...attributes }, label);
}

function link(label, click) {
  return html("button", { type: "button", class: "link", click }, ...breakable(label));
}

const LONGEST_UNBROKEN = 23;

// A name, a path or a formula, whose lines end between its parts. Only a long name is broken between its words.
function breakable(text) {
  const parts = text.split(/(?<=.[/,·*])(?!\/)|(?<=\D\.|\d\.(?=\D))|(?=\+)|(?<= )/);
  const words = parts.flatMap((part) =>
    part.length > LONGEST_UNBROKEN ? part.split(/(?<=_)|(?<=[a-z])(?=[A-Z])/) : part,
  );
  return words
    .filter(Boolean)
    .flatMap((word, at) => (at && !words[at - 1].endsWith(" ") ? [html("wbr"), word] : [word]));
}

// Chooses the option of this value, or else `usual`, and gives the value that is then shown.
function showChoice(select, value, usual) {
  select.value = [...select.options].some((option) => option.value === value) ? value : usual;
  return select.value;
}

function showLegend(element, formulas) {
  const lines = [...new Set(formulas.flatMap(({ legend }) => legend))];
  element.hidden = lines.length === 0;
  element.replaceChildren(...breakable(`where ${lines.join(", ")}`));
}

// A screen reader announces a live region on every change, so this makes none that says the same again.
function say(region, ...children) {
  const text = children.map((child) => child.textContent ?? child).join("");
  if (region.textContent !== text) region.replaceChildren(...children);
}
