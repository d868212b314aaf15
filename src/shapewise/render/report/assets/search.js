// Which nodes the table shows: those of the open module in which every word of the search is found.

function isInScope(module, state) {
  if (state.own) return module === state.module;
  return state.module === "" || module === state.module || module.startsWith(`${state.module}.`);
}

function scopeText({ module, own }) {
  if (own) return module ? `In ${module} itself` : "In no module";
  return module ? `In ${module}` : "In the whole model";
}

// A number matches only a whole number, so that `layers.1` leaves out `layers.10`.
function patternOf(word) {
  const literal = word.replace(/[^\w]/g, "\\$&");
  return new RegExp(`${/^\d/.test(word) ? "(?<!\\d)" : ""}${literal}${/\d$/.test(word) ? "(?!\\d)" : ""}`, "i");
}

// Each match has its node, and the tensors through whose names alone it was found.
function matchingNodes(point, state) {
  const patterns = state.search.split(/\s+/).filter(Boolean).map(patternOf);
  const shapes = new Map(); // by row, which most nodes share with others

  function shapesOf(node) {
    const row = point.variant.rows[node];
    if (!shapes.has(row)) {
      const texts = point.shapesAt(node).map((shape) => `${shape.text} ${point.shapeText(shape)}`);
      shapes.set(row, texts.join(" "));
    }
    return shapes.get(row);
  }

  return point.model.nodes.flatMap(({ name, operator, module, reads, writes }, node) => {
    if (!point.has(node) || !isInScope(module, state)) return [];
    const rest = patterns.filter((pattern) => !pattern.test(`${name} ${operator} ${module} ${shapesOf(node)}`));
    const isFound = (pattern) => [...reads, ...writes].some((tensor) => pattern.test(tensor));
    const named = (verb, tensors) =>
      tensors.filter((tensor) => rest.some((pattern) => pattern.test(tensor))).map((tensor) => `${verb} ${tensor}`);
    if (rest.length === 0) return [{ node, through: [] }];
    return rest.every(isFound) ? [{ node, through: [...named("reads", reads), ...named("writes", writes)] }] : [];
  });
}
