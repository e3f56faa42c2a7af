"""Stores and finds documents with psycopg 3.

python with_psycopg.py 'host=a,b,c dbname=app user=app connect_timeout=5'
"""

import sys
import time
from collections.abc import Callable
from typing import Any

import psycopg
from psycopg.types.json import Jsonb

Connection = psycopg.Connection[tuple[Any, ...]]

# Too few replicas, and an unknown outcome.
RETRIED = {"53000", "40003"}
ATTEMPTS = 8


def transact(conninfo: str, work: Callable[[Connection], None]) -> None:
    """Runs `work` in a transaction on the first host that answers.

    After 40003 the work may have been done already, so it must be safe to repeat.
    """
    for attempt in range(1, ATTEMPTS + 1):
        try:
            # Leaving the block commits, and it is the commit that reaches other nodes.
            with psycopg.connect(conninfo) as connection:
                work(connection)
            return
        except psycopg.Error as error:
            if error.sqlstate not in RETRIED or attempt == ATTEMPTS:
                raise
            print(f"retrying after {error.sqlstate}", file=sys.stderr)
            time.sleep(0.1 * 2**attempt)


def create(connection: Connection) -> None:
    connection.execute("SELECT ring.create_collection('people', key => '{name}')")


def write(connection: Connection) -> None:
    # The key decides the id, so a second put replaces the first.
    ada = Jsonb({"name": "Ada", "born": 1815})
    for (person,) in connection.execute("SELECT ring.put('people', %s)", [ada]):
        fields = Jsonb({"city": "London"})
        connection.execute("SELECT ring.patch('people', %s, %s)", [person, fields])


def read(connection: Connection) -> None:
    query = "SELECT doc FROM people WHERE doc->>'name' = %s"
    for (doc,) in connection.execute(query, ["Ada"]):
        print(doc["name"], doc["born"], doc["city"])


if __name__ == "__main__":
    for step in (create, write, read):
        transact(sys.argv[1], step)
