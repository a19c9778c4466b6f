/** Applications on other limiters. With no `limiter`, each uses that limiter's own store. */

import type { Server } from "node:http";
import type { Options } from "express-rate-limit";
import type { RateLimiter } from "pg-rate-limit";

import { HOST, listening } from "./frameworks.js";

/** Each limit applies to every request. The path /fail answers 500. */
export async function expressRateLimit(limiter: RateLimiter | undefined, limits: Partial<Options>[]) {
  const { default: express } = await import("express");
  const { rateLimit } = await import("express-rate-limit");
  const { PostgresStore } = await import("pg-rate-limit/express-rate-limit");
  const middleware = limits.map((limit, index) => {
    const store = limiter ? { store: new PostgresStore(limiter, { prefix: `limit ${index}` }) } : {};
    return rateLimit({ keyGenerator: (request) => request.get("x-user")!, ...limit, ...store });
  });
  const app = express().set("env", "test").use(middleware);
  app.use((request, response) => void response.sendStatus(request.path === "/fail" ? 500 : 200));
  return { server: await listening(app.listen(0, HOST)), middleware };
}

export interface Throttler {
  name?: string;
  ttl: number;
  limit: number;
  blockDuration?: number;
}

export async function throttler(limiter: RateLimiter | undefined, throttlers: Throttler[]): Promise<Server> {
  const { Controller, Get, Module } = await import("@nestjs/common");
  const { APP_GUARD, NestFactory } = await import("@nestjs/core");
  const { ThrottlerGuard, ThrottlerModule } = await import("@nestjs/throttler");
  const { PostgresThrottlerStorage } = await import("pg-rate-limit/throttler");

  @Controller()
  class Routes {
    @Get()
    index() {
      return "ok";
    }
  }

  const storage = limiter && new PostgresThrottlerStorage(limiter);
  const throttling = ThrottlerModule.forRoot({
    throttlers,
    storage,
    getTracker: (request) => request.get("x-user"),
  });
  @Module({
    imports: [throttling],
    controllers: [Routes],
    providers: [{ provide: APP_GUARD, useClass: ThrottlerGuard }],
  })
  class Root {}

  const app = await NestFactory.create(Root, { logger: false, abortOnError: false });
  const server: Server = await app.listen(0, HOST);
  // This stops the timers of the throttler's own store.
  return server.once("close", () => void app.close());
}
