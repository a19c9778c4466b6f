const { limiter, made } = require("./consumer");

afterAll(() => limiter.close());

test("every entry point loads, and the limiter decides", async () => {
  expect(made).toHaveLength(8);
  expect((await limiter.consume("three", { user: "ann" })).remaining).toBe(2);
});
