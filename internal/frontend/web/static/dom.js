// Builds and updates the page. A string only ever becomes a text node or an attribute's value.

// visible spells out the characters that would hide or reorder the text around them.
export function visible(text) {
  return String(text).replace(/(?![\n\t])[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu, (char) => {
    const code = char.codePointAt(0);
    const [letter, digits] = code < 0x80 ? ['x', 2] : code < 0x10000 ? ['u', 4] : ['U', 8];
    return `\\${letter}${code.toString(16).padStart(digits, '0')}`;
  });
}

const absent = (value) => value === undefined || value === null || value === false || value === '';

// h('td.num', {title: 'x'}, 'text', [more]) makes an element. Absent attributes and children are left out.
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split('.');
  const element = document.createElement(tag);
  if (classes.length) element.className = classes.join(' ');
  for (const child of children.flat(Infinity)) {
    if (absent(child)) continue;
    if (child instanceof Node) element.append(child);
    else if (typeof child !== 'object') element.append(visible(child));
    else for (const [name, value] of Object.entries(child)) if (!absent(value)) element.setAttribute(name, value);
  }
  return element;
}

// canvas is drawn by paint(context, width, colour), at the height that layout(width) gives.
// describe(x, y), if given, says what is under the pointer.
export function canvas(label, drawing) {
  return Object.assign(h('canvas', {role: 'img', 'aria-label': label}), {drawing});
}

export function repaint() {
  const style = getComputedStyle(document.documentElement);
  const colour = (name) => style.getPropertyValue(`--${name}`);
  for (const element of document.querySelectorAll('canvas')) {
    const width = element.clientWidth, height = element.drawing.layout(width);
    element.style.height = `${height}px`;
    element.width = width * devicePixelRatio;
    element.height = height * devicePixelRatio;
    const context = element.getContext('2d');
    context.scale(devicePixelRatio, devicePixelRatio);
    context.font = `11px ${colour('mono')}`;
    element.drawing.paint(context, width, colour);
  }
}

// show changes only what differs, so that focus, typing, selections and scrolling outlast an update.
export function show(parent, ...children) {
  patchChildren(parent, h('div', children));
}

function patchChildren(old, next) {
  const wanted = [...next.childNodes];
  while (old.childNodes.length > wanted.length) old.lastChild.remove();
  wanted.forEach((node, i) => (old.childNodes[i] ? patch(old.childNodes[i], node) : old.append(node)));
}

function patch(old, next) {
  if (old.nodeName !== next.nodeName) {
    old.replaceWith(next);
  } else if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== next.data) old.data = next.data;
  } else if (old.drawing) {
    old.drawing = next.drawing;
    old.ariaLabel = next.ariaLabel;
  } else {
    for (const name of old.getAttributeNames()) if (!next.hasAttribute(name)) old.removeAttribute(name);
    for (const {name, value} of next.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
    patchChildren(old, next);
  }
}
