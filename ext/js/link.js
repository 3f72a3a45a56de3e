// One view's connection to the kernel. recviz/view/_widget.py is its other end.

const PAGE_DOORS = Symbol.for("recviz.doors");
const PAGE_VIEWS = Symbol.for("recviz.views");
const ENDINGS = ["starting", "restarting", "autorestarting", "terminating", "dead"];
// Milliseconds until a question that a subshell has not taken up is also put the ordinary way.
const DOOR_PATIENCE = 3000;

/** JupyterLab takes a subshell's "idle" for the kernel's, and would say so while a cell trains. */
function keepStatusTrue(kernel) {
  const ended = new WeakSet();
  const futures = () => [...(kernel._futures?.values() ?? [])];
  // The kernel keeps those of cells that ended earlier, too.
  for (const { msg, done } of futures()) done.finally(() => ended.add(msg.header)).catch(() => {});
  kernel.iopubMessage.connect((_, { content, parent_header: parent }) => {
    if (content.execution_state !== "idle") return;
    const requests = futures().map(({ msg }) => msg.header);
    const cells = requests.filter(({ msg_type }) => msg_type === "execute_request");
    const own = cells.find(({ msg_id }) => msg_id === parent.msg_id);
    if (own) ended.add(own);
    else if (cells.some((cell) => !ended.has(cell))) kernel._updateStatus("busy");
  });
}

/** A comm on a subshell, which the kernel hears while a cell runs. */
async function openSideDoor(kernel) {
  const comm = kernel.createComm("recviz");
  comm.commsOverSubshells = "perComm";
  await comm.subshellStarted;
  comm.open({});
  return comm;
}

async function sideDoor(kernel) {
  // One for the page, since each costs the kernel a thread. A restart closes it.
  const doors = (globalThis[PAGE_DOORS] ??= new WeakMap());
  const known = doors.get(kernel);
  if (!known) keepStatusTrue(kernel);
  if (known && (await known).isDisposed && doors.get(kernel) === known) doors.delete(kernel);
  if (!doors.has(kernel)) doors.set(kernel, openSideDoor(kernel));
  return doors.get(kernel);
}

/** Calls `onState` with "gone" for good, or "away" and "open" by turns. Returns how to stop. */
function watchKernel(kernel, onState) {
  const slots = [
    [kernel?.statusChanged, (_, status) => ENDINGS.includes(status) && onState("gone")],
    [kernel?.disposed, () => onState("gone")],
    [kernel?.connectionStatusChanged, (_, now) => onState(now === "connected" ? "open" : "away")],
  ];
  for (const [signal, slot] of slots) signal?.connect(slot);
  return () => slots.forEach(([signal, slot]) => signal?.disconnect(slot));
}

/**
 * The link has a `state`, and calls `onChange()` when that changes. It calls `onChoice(choice)`
 * when another view of the same tracker selects rows.
 */
export function connect(model, { onChange, onChoice }) {
  const view = Math.random().toString(36).slice(2);
  const kernel = model.widget_manager?.kernel;
  const views = (globalThis[PAGE_VIEWS] ??= new Map());
  const group = model.get("group");
  const awaited = new Map();
  let [serial, shown] = [0, null];

  function become(state) {
    if (link.state === "gone" || link.state === state) return;
    link.state = state;
    onChange();
  }

  function sendAfterCell(message) {
    try {
      if (link.state !== "gone") model.send(message);
    } catch {
      become("gone");
    }
  }

  function sendAtOnce(message) {
    if (!link.whileBusy || link.state === "gone") return;
    const widget = model.get("address");
    sideDoor(kernel).then((comm) => comm.send({ ...message, widget })).catch(console.warn);
  }

  // The first way reaches the kernel before the next cell does. It drops what it hears twice.
  function tell(content) {
    const message = { ...content, view, serial: ++serial };
    sendAfterCell(message);
    sendAtOnce(message);
  }

  const peers = () => [...views.values()].filter((peer) => peer.open && peer.group === group);
  const link = {
    state: "open",
    whileBusy: Boolean(kernel?.supportsSubshells),
    hint: model.get("hint"),
    choice: (peers()[0] ?? { choice: model.get("choice")?.rows }).choice ?? null,
    look(table, tab) {
      if (shown !== `${table} ${tab}`) tell({ look: table, tab });
      shown = `${table} ${tab}`;
    },
    select(choice) {
      for (const peer of peers()) peer.adopt(choice);
      tell({ select: choice });
    },
    /** `onPart` gets each part of the answer, until the `topic` has another question. */
    ask(topic, question, onPart) {
      const message = { ...question, view, ask: `${view} ${++serial}` };
      clearTimeout(awaited.get(topic)?.timer);
      const timer = setTimeout(sendAfterCell, link.whileBusy ? DOOR_PATIENCE : 0, message);
      awaited.set(topic, { ask: message.ask, onPart, timer });
      sendAtOnce(message);
    },
    close() {
      own.open = false;
      stopWatching();
    },
  };
  const own = {
    group,
    open: true,
    choice: link.choice,
    adopt: (choice) => onChoice((own.choice = choice)),
  };
  views.set(view, own);

  model.on("msg:custom", (part) => {
    const asker = [...awaited.values()].find(({ ask }) => ask === part.answer);
    clearTimeout(asker?.timer);
    asker?.onPart(part);
  });
  // What this page's views chose is known already, and may have been overtaken.
  model.on("change:choice", () => {
    const { rows, by } = model.get("choice");
    if (!views.has(by)) own.adopt(rows ?? null);
  });
  model.on("comm:close", () => become("gone"));
  const stopWatching = watchKernel(kernel, become);
  return link;
}
