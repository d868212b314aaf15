// The serving view: its settings, the verdict, the memory, and the same verdict for each preset device.

const MOST_SLID = { batch: 1024n, context: 2n ** 20n };

const inBytes = (number) => rounded(number, true);
const counted = (number, noun) => `${exact(number)} ${noun}${number === 1n ? "" : "s"}`;
const largestText = (size) => (size === null ? "no limit" : size ? exact(size) : "none");

// The address holds only what differs from the opening view.
function servingChanges(engine, settings) {
  const usual = { ...engine.start, devices: "1" };
  return Object.fromEntries(Object.entries(settings).map(([key, to]) => [key, `${to}` === usual[key] ? "" : `${to}`]));
}

function settingsView({ engine }, page) {
  const [device, devices] = [byId("device"), byId("devices")];
  const reach = { ...MOST_SLID, context: engine.limit ?? MOST_SLID.context };
  const sizes = Object.keys(reach).map((key) => {
    const resized = (size) => servingChanges(engine, { [key]: size });
    return { key, ...sizeControl(page, { label: key, least: 1n, most: engine.noLimit - 1n, keys: [key], resized }) };
  });
  const budget = budgetField(page, "budget", "memory", { device: "" });
  byId("serving-sizes").append(...sizes.map(({ element }) => element));
  byId("budget-label").append(budget.field);
  byId("budget-label").after(budget.mistake);
  device.append(...engine.presets.map(({ key, name }) => new Option(name, key)));
  device.addEventListener("change", () => page.change({ device: device.value, memory: "" }));
  devices.append(...engine.counts.map((count) => new Option(exact(count), count)));
  devices.addEventListener("change", () => page.change(servingChanges(engine, { devices: devices.value })));
  const opening = Object.fromEntries(Object.keys(engine.readers).map((key) => [key, OPENING[key]]));
  byId("serving-reset").addEventListener("click", () => page.change(opening));
  const remarks = {
    batch: ["Sequences at once"],
    context: [
      `Tokens in each. ${engine.limit ? `The model's own limit is ${exact(engine.limit)}.` : "The model states no limit."}`,
    ],
  };

  return (settings, state) => {
    for (const { key, draw } of sizes)
      draw(settings[key], (reach[key] = larger(reach[key], settings[key])), remarks[key]);
    budget.show(state.memory);
    device.value = settings.room?.key ?? "";
    devices.value = settings.devices;
    const options = [`--batch ${settings.batch}`, `--context ${settings.context}`];
    if (settings.room)
      options.push(state.memory ? `--memory ${state.memory.replaceAll(" ", "")}` : `--device ${state.device}`);
    if (settings.devices > 1n) options.push(`--devices ${settings.devices}`);
    if (engine.command) showCommand(byId("llm-command"), [engine.command, ...options].join(" "));
  };
}

function verdictView({ engine }, page) {
  function headline(settings) {
    const { room, devices } = settings;
    const { total } = engine.bytes(settings);
    const needs = `It needs ${inBytes(total)}${devices > 1n ? " on each device" : ""}`;
    if (engine.isTooLong(settings)) {
      return [
        "broken",
        `It does not fit: the model's own limit is ${counted(engine.limit, "token")}`,
        "No amount of memory changes that.",
      ];
    }
    if (!room) return ["", needs, "Choose a device or type a budget, to see whether it fits and how far."];
    const fits = engine.fits(settings);
    const kept = room.memory - room.usable;
    const gap = inBytes(fits ? room.usable - total : total - room.usable);
    const engines = kept ? `and ${inBytes(kept)} is kept for the engine` : "with nothing kept for the engine";
    const verdict = `It ${fits ? "fits" : "does not fit"} in ${inBytes(room.memory)}${devices > 1n ? " a device" : ""}`;
    return [
      fits ? "fine" : "broken",
      verdict,
      `${needs}, ${engines}. ${fits ? `That leaves ${gap}.` : `That is ${gap} too much.`}`,
    ];
  }

  function limitTile(id, title, text, ...meaning) {
    return html(
      "div",
      { id },
      html("dt", {}, title),
      html("dd", { class: "large" }, text),
      html("dd", { class: "quiet meaning" }, ...meaning),
    );
  }

  function limits(settings) {
    const [context, held] = [engine.largestContext(settings), engine.contextByMemory(settings)];
    const isAtLimit = engine.limit !== null && context === engine.limit;
    const why = isAtLimit
      ? `: the model's own limit, and memory would hold ${held === null ? "any" : exact(held)}`
      : "";
    const tiles = [
      limitTile(
        "largest-context",
        "Largest context",
        largestText(context),
        `For ${counted(settings.batch, "sequence")}${why}`,
      ),
    ];
    if (engine.isTooLong(settings)) return tiles;
    const batch = largestText(engine.largestBatch(settings));
    tiles.push(limitTile("largest-batch", "Largest batch", batch, `At ${counted(settings.context, "token")}`));
    if (engine.fits(settings)) return tiles;
    const devices = engine.devicesNeeded(settings);
    const remedy = devices
      ? link(`Use ${counted(devices, "device")}`, () => {
          page.change(servingChanges(engine, { devices }));
          byId("devices").focus();
        })
      : "No number that the heads allow is enough";
    return [...tiles, limitTile("devices-needed", "Devices needed", devices ? exact(devices) : "–", remedy)];
  }

  return (settings) => {
    const [kind, title, detail] = headline(settings);
    say(byId("verdict"), html("h2", { class: `large ${kind}` }, title), html("p", {}, detail));
    byId("limits").replaceChildren(...(settings.room ? limits(settings) : []));
  };
}

function servedMemoryView({ engine }) {
  const titles = {
    weights: "Weights",
    cache: engine.symbols.past ? "KV cache" : "State",
    activations: "Activations",
    total: "Total",
  };
  const [perToken, state] = [engine.cacheBytes.token, engine.cacheBytes.state].map(BigInt);

  return (settings) => {
    const { batch, context, devices, room } = settings;
    const [each, whole] = [engine.bytes(settings), engine.bytes({ ...settings, devices: 1n })];
    const isWindowed = whole.cache < batch * (state + context * perToken);
    const remarks = {
      ...engine.remarks,
      cache: engine.remarks.cache + (isWindowed ? ", less past a window" : ""),
      total: `for ${counted(batch, "sequence")} of ${counted(context, "token")}`,
    };
    const tiles = Object.entries(titles).map(([key, title]) => {
      const onOne = each[key] === whole[key] ? "Not divided" : `${inBytes(whole[key])} on a single device`;
      const remark =
        devices > 1n ? `${onOne}: ${remarks[key]}` : remarks[key].replace(/^./, (first) => first.toUpperCase());
      return tile(`served-${key}`, { title, bytes: true }, { value: each[key] }, remark);
    });
    byId("served-title").textContent =
      devices > 1n ? `Memory on each of ${counted(devices, "device")}` : "Memory needed";
    byId("served").replaceChildren(...tiles);
    const kept = room ? room.memory - room.usable : 0n;
    drawStack(byId("served-stack"), { ...each, engine: kept }, room?.memory);
    byId("stack-key").hidden = !room;
    if (!room) return;
    const extent = engine.hasRoom(settings) ? "The whole bar is" : "The red line is what goes past";
    byId("stack-key").textContent =
      `${extent} ${inBytes(room.memory)}.${kept ? " The hatched part is the engine's." : ""}`;
  };
}

function presetsView({ engine }, page) {
  function row(settings, room) {
    const on = { ...settings, room };
    const fits = engine.fits(on);
    const needed = fits ? null : engine.devicesNeeded(on);
    const choose = link(room.name, () => {
      page.change({ device: room.key, memory: "" });
      byId("presets").querySelector("[aria-current] button").focus();
    });
    const cells = [inBytes(room.memory), largestText(engine.largestContext(on)), largestText(engine.largestBatch(on))];
    return html(
      "tr",
      { "aria-current": room === settings.room ? "true" : null },
      html("th", { scope: "row" }, choose),
      html("td", { class: fits ? "fine" : "broken" }, fits ? "Yes" : needed ? `Needs ${exact(needed)}` : "No"),
      ...cells.map((text) => html("td", { class: "number" }, text)),
    );
  }

  const bySize = engine.presets.toSorted((a, b) => compare(a.memory, b.memory));
  return (settings) => {
    byId("presets-scope").textContent =
      `On ${counted(settings.devices, "device")}. The largest context is for ${counted(settings.batch, "sequence")}, ` +
      `and the largest batch is at ${counted(settings.context, "token")}.`;
    byId("presets").tBodies[0].replaceChildren(...bySize.map((room) => row(settings, room)));
  };
}

function servingView(model, page) {
  const views = [settingsView, verdictView, servedMemoryView, presetsView].map((make) => make(model, page));
  return (_, state) => {
    const settings = model.engine.settingsIn(state);
    for (const draw of views) draw(settings, state);
  };
}
