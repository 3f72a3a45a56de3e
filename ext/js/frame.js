// Reads the frames of recviz/view/_frame.py, which describes the format.

export function inflate(bytes, format) {
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream(format));
  return new Response(stream).arrayBuffer();
}

/** The overview, and then the details of some tables. */
export function decodeFrame(bytes) {
  const view = new DataView(bytes.buffer, bytes.byteOffset, bytes.byteLength);
  const parts = [];
  for (let at = 0; at < view.byteLength; at += 4 + view.getUint32(at, true)) {
    parts.push(new Uint8Array(view.buffer, view.byteOffset + at + 4, view.getUint32(at, true)));
  }
  return Promise.all(parts.map(decodePart));
}

async function decodePart(bytes) {
  const buffer = await inflate(bytes, "deflate");
  const size = new DataView(buffer).getUint32(0, true);
  const planes = new Uint8Array(buffer, 4 + size);
  return JSON.parse(new TextDecoder().decode(new Uint8Array(buffer, 4, size)), (_key, value) => {
    if (!value?.$counts) return value;
    const [offset, length, depth] = value.$counts;
    const counts = new Float64Array(length);
    for (let plane = depth - 1; plane >= 0; plane--) {
      const start = offset + plane * length;
      for (let i = 0; i < length; i++) counts[i] = counts[i] * 256 + planes[start + i];
    }
    return counts;
  });
}

/** Turns {a: [1, 2], b: [3, 4]} into [{a: 1, b: 3}, {a: 2, b: 4}]. */
export function records(columns = {}) {
  const entries = Object.entries(columns);
  const line = (_, index) => Object.fromEntries(entries.map(([key, all]) => [key, all[index]]));
  return entries.length ? entries[0][1].map(line) : [];
}
