-- A comments table that limits its own writers, whichever application writes to it.

CREATE EXTENSION IF NOT EXISTS rate_limit;

CREATE TABLE comments (
    id        bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    post_id   bigint NOT NULL,
    author_id bigint NOT NULL,
    body      text NOT NULL
);

-- Keys name the table's columns. No rule names `body`, so the guard never reads it.
SELECT rl_define('comments', '[
  {"name": "author", "key": "{author_id}",
   "policy": {"algorithm": "sliding_window", "limit": 5, "window": "1 minute"}},
  {"name": "author_on_post", "key": "{author_id}:{post_id}",
   "policy": {"algorithm": "quota", "limit": 20, "period": "1 day"}}]');

CREATE TRIGGER limit_comments AFTER INSERT ON comments
    FOR EACH ROW EXECUTE FUNCTION rl_guard('comments');
