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

// A path or a formula, whose lines end between its parts and not inside a number.
function breakable(text) {
  return text.split(/(?<=.[/,])(?!\/)|(?=\+)/).flatMap((piece) => [piece, html("wbr")]);
}

// A screen reader announces a live region on every change, so this makes none that says the same again.
function say(region, ...children) {
  const text = children.map((child) => child.textContent ?? child).join("");
  if (region.textContent !== text) region.replaceChildren(...children);
}
