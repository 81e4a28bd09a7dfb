// Routes, polls, signs in, and says how far the page can be believed.
import {h, repaint, show, visible} from './dom.js';
import {address, badge, duration, empty, followAddress, link, outside, route, title} from './parts.js';
import {cluster, health, sample} from './cluster.js';
import {run, runs} from './runs.js';
import {trial, trials} from './trials.js';
import {gpus, job} from './gpus.js';
import {key, keys} from './keys.js';

const pollMs = 2000;
const lateMs = 6000;
const giveUpMs = 12000;

const views = new Map(Object.entries({cluster, runs, run, trials, trial, gpus, job, keys, key}));
const tabs = {Cluster: ['cluster'], Runs: ['runs', 'run'], Trials: ['trials', 'trial'], GPUs: ['gpus', 'job'], Keys: ['keys', 'key']};
const [top, notice, main, tip] = ['top', 'notice', 'view', 'tip'].map((id) => document.getElementById(id));

// Feed polls one path. When the member fails it keeps the last answer, and says why in `failure`.
class Feed {
  constructor(path, onData) {
    Object.assign(this, {path, onData, asked: Date.now()});
    this.poll();
  }

  async poll() {
    if (!document.hidden || !this.answer) await this.fetch();
    if (this.stopped) return;
    this.timer = setTimeout(() => this.poll(), pollMs); // first, so that a view that throws cannot freeze the page
    render();
  }

  async fetch() {
    this.asked = Date.now();
    try {
      const headers = sessionStorage.token ? {Authorization: sessionStorage.token} : {};
      const response = await fetch(`api/${this.path}`, {headers, signal: AbortSignal.timeout(giveUpMs)});
      const answer = response.status === 431 ? {error: 'This address is too long.'} : await response.json();
      if (response.status >= 500 || response.status === 429) {
        this.failure = `The member cannot answer: ${answer.error ?? answer.message}.`;
      } else if (!this.stopped) {
        Object.assign(this, {answer, status: response.status, at: Date.now(), failure: ''});
        if (answer.data) this.onData?.(answer.data);
      }
    } catch {
      this.failure = 'This member does not answer.';
    }
    this.asked = 0;
  }

  trouble() {
    return this.failure || (this.asked && Date.now() - this.asked > lateMs ? 'This member is slow to answer.' : '');
  }

  stop() {
    this.stopped = true;
    clearTimeout(this.timer);
  }
}

let pulse; // the cluster's feed, which runs on every page
let page;
let refusal = '';

function navigate() {
  if (page !== pulse) page?.stop();
  const {name, query} = followAddress();
  const same = page?.path.split('?')[0] === name;
  page = name === 'cluster' || !views.has(name) ? pulse : new Feed(`${name}?${new URLSearchParams(query)}`);
  tip.hidden = true;
  if (!same) {
    main.replaceChildren();
    scrollTo(0, 0);
  }
  for (const form of main.querySelectorAll('form')) form.reset();
  render();
}

function restart() {
  pulse?.stop();
  page?.stop();
  page = null;
  pulse = new Feed('cluster', sample);
  navigate();
}

function render() {
  const {name, query} = route();
  const locked = page.status === 401 || pulse.status === 401;
  const trouble = page.trouble() || pulse.trouble(), stale = !locked && page.answer?.stale;
  const state = trouble ? 'no_answer' : pulse.answer?.data && health(pulse.answer.data);
  document.title = visible([query.id ?? query.name, name, 'muster'].filter(Boolean).join(' · '));
  show(top, header(name, state, locked));
  show(notice, (trouble || stale) && staleNotice(trouble, stale));
  main.classList.toggle('stale', Boolean(trouble));
  if (locked) show(main, signInForm());
  else if (!views.has(name)) show(main, title('No such page'));
  else if (page.answer?.error) show(main, title(page.status === 403 ? 'Not permitted' : 'Nothing to show'), h('section.card', empty(page.answer.error)));
  else if (page.answer) show(main, views.get(name)(page.answer.data));
  else if (trouble) show(main);
  repaint();
}

function header(name, state, locked) {
  const self = pulse.answer?.data?.members.find((member) => member.self), user = !locked && pulse.answer?.user;
  return h('div.bar',
    h('a.brand', {href: '#/'}, h('img', {src: 'icon.svg', alt: ''}), 'muster'),
    h('nav', Object.entries(tabs).map(([text, names]) => h('a', {href: address(names[0]), 'aria-current': names.includes(name) && 'page'}, text))),
    h('div.session',
      state && link('cluster', {}, badge(state)),
      self && h('span.faint', `via ${self.name}`),
      user && h('span.user', user),
      user && sessionStorage.token && h('form.signout', h('button', 'Sign out'))));
}

function staleNotice(trouble, stale) {
  const others = (pulse.answer?.data?.members ?? []).filter((member) => !member.self && member.urls.length);
  const age = page.at ? ` What you see is ${duration(Date.now() - page.at)} old.` : '';
  return h('div.banner', h('strong', 'Stale. '),
    trouble ? `${trouble}${age}` : `This is one member’s last known state: ${stale}.`,
    others.length > 0 && h('span.others', 'Open on', others.map((member) => outside(`${member.urls[0]}/ui/${location.hash}`, member.name, {}))));
}

function signInForm() {
  return h('form.card.signin', h('h1', 'Sign in'), h('p.faint', 'This cluster has access control on.'),
    h('label', 'User', h('input', {name: 'user', autocomplete: 'username', required: true})),
    h('label', 'Password', h('input', {name: 'password', type: 'password', autocomplete: 'current-password', required: true})),
    h('button.primary', 'Sign in'), h('p.refusal', {role: 'alert'}, refusal));
}

async function signIn({user, password}) {
  try {
    const body = JSON.stringify({name: user, password});
    const response = await fetch('../v3/auth/authenticate', {method: 'POST', body, signal: AbortSignal.timeout(giveUpMs)});
    const answer = await response.json();
    refusal = response.ok ? '' : /invalid user ID or password/.test(answer.message) ? 'The user or the password is wrong.' : answer.message;
    if (response.ok) sessionStorage.token = answer.token;
  } catch {
    refusal = 'This member does not answer.';
  }
  if (refusal) render();
  else restart();
}

addEventListener('submit', (event) => {
  event.preventDefault();
  const fields = Object.fromEntries(new FormData(event.target));
  if (event.target.matches('.signin')) {
    signIn(fields);
  } else if (event.target.matches('.signout')) {
    sessionStorage.clear();
    restart();
  } else {
    location.hash = address(route().name, fields);
  }
});

addEventListener('mousemove', (event) => {
  const text = event.target.drawing?.describe?.(event.offsetX, event.offsetY);
  tip.hidden = !text;
  if (!text) return;
  show(tip, text);
  tip.style.left = `${Math.max(0, Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 24))}px`;
  tip.style.top = `${event.clientY + 16}px`;
});

addEventListener('hashchange', navigate);
addEventListener('resize', repaint);
matchMedia('(prefers-color-scheme: dark)').addEventListener('change', repaint);
setInterval(() => (page.trouble() || pulse.trouble()) && render(), 1000);
restart();
