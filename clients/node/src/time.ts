import { timedOut } from "./errors.js";

/** The longest delay that a timer takes, in milliseconds. */
export const MAX_DELAY = 2 ** 31 - 1;

/** The outcome of `work`, or `RateLimitUnavailable` if that takes too long. The work goes on. */
export function within<T>(milliseconds: number, work: Promise<T>): Promise<T> {
  return new Promise((resolve, reject) => {
    const timer = setTimeout(() => reject(timedOut(milliseconds)), milliseconds);
    work.then(
      (value) => {
        clearTimeout(timer);
        resolve(value);
      },
      (error) => {
        clearTimeout(timer);
        reject(error);
      },
    );
  });
}
