"""What the extension does as an apply worker exits loses none of the application's rows."""

from harness import eventually
from harness.calls import define, left
from harness.replication import Link
from harness.rules import quota

#: Ends the apply worker in the middle of its next commit of an order, once.
DIE_ONCE = """
    CREATE SEQUENCE commits;
    CREATE FUNCTION die_once() RETURNS trigger LANGUAGE plpgsql AS $$
    BEGIN
      IF nextval('public.commits') = 1 THEN
        PERFORM pg_terminate_backend(pg_backend_pid()), pg_sleep(60);
      END IF;
      RETURN NULL;
    END $$;
    CREATE CONSTRAINT TRIGGER die_once AFTER INSERT ON orders INITIALLY DEFERRED
      FOR EACH ROW EXECUTE FUNCTION die_once();
    ALTER TABLE orders ENABLE ALWAYS TRIGGER die_once"""


def test_a_transaction_that_was_cut_short_is_applied_again(link: Link) -> None:
    link.subscriber.execute("LOAD 'rate_limit'")
    link.subscriber.execute("ALTER SYSTEM SET rate_limit.max_workers = 0")
    link.subscriber.execute("SELECT pg_reload_conf()")
    link.subscribe()
    define(link.publisher, quota(100))
    link.catch_up()
    # The apply worker is left as the only one to save this charge.
    with link.target.connect() as reader:
        reader.execute("SET default_transaction_read_only = on")
        reader.consume("r")
        pid = reader.one("SELECT pg_backend_pid()")
    is_there = "SELECT count(*) FROM pg_stat_activity WHERE pid = %s"
    eventually(lambda: not link.subscriber.one(is_there, pid))

    link.subscriber.execute(DIE_ONCE)
    link.publisher.execute("INSERT INTO orders (tenant) VALUES (7)")
    link.catch_up()
    assert link.subscriber.one("SELECT count(*) FROM orders WHERE tenant = 7") == 1
    # The sum, and the same charge for the account that the publisher may start.
    assert link.subscriber.one("SELECT count(*) FROM rate_limit.logged_counters") == 2
    assert left(link.subscriber) == 99
