"""An account whose oldest charges are no longer kept apart still gives each back where it was."""

import pytest

from harness import FROZEN, Conn, NewServer
from harness.quotas import Customer, day
from harness.storage import wait_until_saved


def alternate(conn: Conn, calls: int, limit: int, end: str = "COMMIT") -> None:
    """Each call costs 1, and has another limit than the one before."""
    conn.execute(f"""DO $$ BEGIN FOR n IN 1..{calls} LOOP
      PERFORM set_config('synchronous_commit', 'off', true),
              rl_charge('r', jsonb_build_object('id', 7, 'limit', {limit} + mod(n, 2)));
      {end};
    END LOOP; END $$""")


def test_credit_that_was_used_up_comes_back(conn: Conn) -> None:
    ann = Customer(conn).define()
    ann.consume(10)
    ann.top_up(50)
    ann.charge(50, "e")
    conn.at(day(32))
    alternate(conn, 1010, 5000)
    ann.refund(event="e")
    assert (ann.credit(), ann.bills()) == (50, [(10, 0, 0), (1010, 0, 0)])


@pytest.mark.parametrize("calls", [10, 120])
@pytest.mark.parametrize("limit", [5000, 0])
def test_a_late_event_takes_back_what_has_rolled_over(conn: Conn, calls: int, limit: int) -> None:
    ann = Customer(conn, 100).define(rollover=1)
    ann.consume(1)
    conn.at(day(32))
    ann.top_up(500)
    alternate(conn, calls, limit)
    ann.charge(150, at=day(30))
    spent = 0 if limit else calls - 1
    assert (ann.credit(), ann.bills()) == (500 - spent, [(151, 0, 51), (calls, spent, 0)])


def test_a_refund_of_old_charges_survives_a_crash(new_server: NewServer) -> None:
    server = new_server(FROZEN)
    db = server.create_database()
    ann = Customer(db.connect(), 5000).define()
    alternate(ann.conn, 150, 5000, end="NULL")
    wait_until_saved(ann.conn)
    ann.consume(1, 6000)
    ann.consume(1, 7000)
    ann.refund(140)
    server.kill()
    server.start()
    assert ann.on(db.connect()).bills() == [(12, 0, 0)]
