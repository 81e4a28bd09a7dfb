// Draws a run's ranks. Each state has a shape of its own, which holds down to five pixels.
import {canvas} from './dom.js';
import {count, duration, number, sum} from './parts.js';

const maxCells = 40_000; // beyond this, a cell is a node
const idealHeight = 460;
const pitches = [34, 28, 22, 18, 14, 12, 10, 9, 8, 7, 6];
const gutter = 52;

const shapes = {
  joined(context, x, y, size, colour) {
    context.fillStyle = colour('cell');
    context.fillRect(x, y, size, size);
  },
  finished(context, x, y, size, colour) {
    context.fillStyle = colour('faint');
    context.fillRect(x, y + Math.floor(size / 3), size, Math.ceil(size / 3));
  },
  blocked(context, x, y, size, colour) {
    context.fillStyle = colour('busy');
    context.beginPath();
    context.arc(x + size / 2, y + size / 2, size / 3, 0, 2 * Math.PI);
    context.fill();
  },
  awaited(context, x, y, size, colour) {
    const line = size > 10 ? 2 : 1;
    Object.assign(context, {strokeStyle: colour('awaited'), lineWidth: line});
    context.strokeRect(x + line / 2, y + line / 2, size - line, size - line);
  },
  lost(context, x, y, size, colour) {
    const inset = size / 8;
    Object.assign(context, {strokeStyle: colour('bad'), lineWidth: Math.max(1.6, size / 5)});
    context.beginPath();
    context.moveTo(x + inset, y + inset);
    context.lineTo(x + size - inset, y + size - inset);
    context.moveTo(x + size - inset, y + inset);
    context.lineTo(x + inset, y + size - inset);
    context.stroke();
  },
};

export const states = ['joined', 'blocked', 'finished', 'awaited', 'lost'];
export const swatch = (state) => canvas(state, {layout: () => 12, paint: (context, _, colour) => shapes[state](context, 0, 0, 12, colour)});
export const span = (first, ranks) => (ranks > 1 ? `${first}–${first + ranks - 1}` : `${first}`);
export const byNode = (seats) => sum(seats.map((seat) => seat.ranks)) > maxCells;

// grid takes seats that each know their first rank.
export function grid(seats, label) {
  const whole = byNode(seats);
  const cells = seats.flatMap((seat) => Array.from({length: whole ? 1 : seat.ranks}, (_, i) => ({seat, rank: seat.first + i})));
  // A gap follows each node, if all are of one handy size.
  const even = !whole && seats.every((seat) => seat.ranks === seats[0].ranks) && seats[0].ranks > 1 && seats[0].ranks <= 16;
  const group = even ? seats[0].ranks : 1;
  let pitch, stride, columns;
  const layout = (width) => {
    for (pitch of pitches) {
      stride = group * pitch + (even ? Math.ceil(pitch / 3) : 0);
      columns = group * Math.max(1, Math.floor((width - gutter) / stride));
      if (Math.ceil(cells.length / columns) * pitch <= idealHeight) break;
    }
    return Math.max(14, Math.ceil(cells.length / columns) * pitch);
  };
  const paint = (context, _, lookUp) => {
    const colours = {}, colour = (name) => (colours[name] ??= lookUp(name));
    const size = pitch - (pitch > 18 ? 4 : pitch > 9 ? 2 : 1), rowsPerLabel = Math.ceil(28 / pitch);
    Object.assign(context, {textAlign: 'right', textBaseline: 'middle'});
    cells.forEach(({seat, rank}, i) => {
      const row = Math.floor(i / columns), column = i % columns, y = row * pitch;
      shapes[seat.state](context, gutter + Math.floor(column / group) * stride + (column % group) * pitch, y, size, colour);
      if (column === 0 && row % rowsPerLabel === 0) {
        context.fillStyle = colour('faint');
        context.fillText(rank, gutter - 10, Math.max(6, y + size / 2 + 1));
      }
    });
  };
  const describe = (x, y) => {
    const column = Math.floor((x - gutter) / stride) * group + Math.min(group - 1, Math.floor(((x - gutter) % stride) / pitch));
    const cell = x >= gutter && column < columns && cells[Math.floor(y / pitch) * columns + column];
    if (!cell) return '';
    const {host, state, silent_ms: silent, waits, first, ranks} = cell.seat;
    return [whole ? `ranks ${span(first, ranks)}` : `rank ${number(cell.rank)}`, host ?? 'no node yet', state,
      waits && count(waits, 'wait'), silent && `heard ${duration(silent)} ago`].filter(Boolean).join(' · ');
  };
  return canvas(label, {layout, paint, describe});
}
