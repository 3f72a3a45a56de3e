// The adapter between anywidget and the dashboard. recviz/widgets/_widget.py is its other end.

import { mountDashboard } from "./dashboard.js";
import { importPlotly } from "./library.js";

const PAGE_PLOTLY = Symbol.for("recviz.plotly");
const PAGE_DOORS = Symbol.for("recviz.doors");

async function fetchPlotly(model) {
  try {
    return (await model.widget_manager.get_model(model.get("library"))).get("plotly");
  } catch {
    // This front end keeps widgets apart. The kernel answers once no cell is running.
    return new Promise((resolve) => {
      model.on("msg:custom", (message, [bytes]) => message.here === "plotly" && resolve(bytes));
      model.send({ need: "plotly" });
    });
  }
}

function sharedPlotly(model) {
  return (globalThis[PAGE_PLOTLY] ??= importPlotly(fetchPlotly(model)).catch((error) => {
    delete globalThis[PAGE_PLOTLY];
    throw error;
  }));
}

/** JupyterLab takes a subshell's "idle" for the kernel's, and would say so while a cell trains. */
function keepStatusTrue(kernel) {
  const ended = new WeakSet();
  kernel.iopubMessage.connect((_, { content, parent_header: parent }) => {
    if (content.execution_state !== "idle") return;
    const requests = [...(kernel._futures?.values() ?? [])].map(({ msg }) => msg.header);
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

async function sideDoor(model) {
  const kernel = model.widget_manager?.kernel;
  if (!kernel?.supportsSubshells) return null;
  // One for the page, since each costs the kernel a thread. A restart closes it.
  const doors = (globalThis[PAGE_DOORS] ??= new WeakMap());
  const known = doors.get(kernel);
  if (!known) keepStatusTrue(kernel);
  if (known && (await known).isDisposed && doors.get(kernel) === known) doors.delete(kernel);
  if (!doors.has(kernel)) doors.set(kernel, openSideDoor(kernel));
  return doors.get(kernel);
}

/** Returns a function that tells the kernel which table this view shows. */
function lookerOf(model, view) {
  let [shown, serial] = [null, 0];
  return (look) => {
    if (shown === look) return;
    const message = { look: (shown = look), view, serial: ++serial };
    model.send(message);
    const widget = model.get("address");
    sideDoor(model).then((comm) => comm?.send({ ...message, widget })).catch(console.warn);
  };
}

function kernelOf(model, view) {
  let serial = 0;
  let awaited = null;
  model.on("msg:custom", (message) => {
    if (awaited && message.answer === awaited.ask) awaited.onAnswer(message);
  });
  return {
    choice: model.get("choice"),
    select: (choice) => model.send({ select: choice, view, serial: ++serial }),
    ask(question, onAnswer) {
      awaited = { ask: `${view} ${++serial}`, onAnswer };
      model.send({ ...question, ask: awaited.ask });
    },
  };
}

export default {
  render({ model, el }) {
    const view = Math.random().toString(36).slice(2);
    const [onLook, kernel] = [lookerOf(model, view), kernelOf(model, view)];
    const dashboard = mountDashboard(el, { plotly: sharedPlotly(model), onLook, kernel });
    const traits = ["frame", "status", "message"];
    const update = () => dashboard.update(...traits.map((name) => model.get(name)));
    for (const name of traits) model.on(`change:${name}`, update);
    update();
    return dashboard.destroy;
  },
};
