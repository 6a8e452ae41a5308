// Keeping one part of the page up to date without keeping the service busy.

import { Problem } from "./api.js";

const LONGEST_PAUSE_MS = 10_000;

// `now` drops any run that is under way, for a user's action. `soon` is for a change in the store:
// it waits `rest` times as long as the last run took, so that slow work is repeated seldom.
export function refresher(work, { least = 300, rest = 3 } = {}) {
  let [running, timer, wanted, due] = [null, null, false, 0];

  async function now() {
    running?.abort();
    clearTimeout(timer);
    const [mine, began] = [new AbortController(), performance.now()];
    [running, timer, wanted] = [mine, null, false];
    try {
      await work(mine.signal);
    } catch (error) {
      if (!mine.signal.aborted && !(error instanceof Problem)) throw error; // the next run retries
    } finally {
      if (running === mine) {
        const pause = Math.min(rest * (performance.now() - began), LONGEST_PAUSE_MS);
        [running, due] = [null, performance.now() + Math.max(least, pause)];
        if (wanted) soon();
      }
    }
  }

  function soon() {
    if (running) wanted = true;
    else timer ??= setTimeout(now, due - performance.now());
  }

  return { now, soon };
}
