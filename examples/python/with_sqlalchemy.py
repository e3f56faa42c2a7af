"""Maps a collection to a class with SQLAlchemy 2.

python with_sqlalchemy.py 'postgresql+psycopg://app@/app?host=a:5432&host=b:5432'
"""

import sys
import time
from collections.abc import Callable
from typing import Any
from uuid import UUID

from sqlalchemy import Engine, FetchedValue, create_engine, select, text
from sqlalchemy.dialects.postgresql import JSONB
from sqlalchemy.exc import DBAPIError
from sqlalchemy.ext.mutable import MutableDict
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

# Too few replicas, and an unknown outcome.
RETRIED = {"53000", "40003"}
ATTEMPTS = 8


class Base(DeclarativeBase):
    pass


class Person(Base):
    __tablename__ = "people"

    # The server fills the id in.
    id: Mapped[UUID] = mapped_column(primary_key=True, server_default=FetchedValue())
    doc: Mapped[dict[str, Any]] = mapped_column(MutableDict.as_mutable(JSONB))


def transact(engine: Engine, work: Callable[[Session], None]) -> None:
    """Runs `work` in a transaction on the first host that answers.

    After 40003 the work may have been done already, so it must be safe to repeat.
    """
    for attempt in range(1, ATTEMPTS + 1):
        try:
            # Leaving the block commits, and it is the commit that reaches other nodes.
            with Session(engine) as session, session.begin():
                work(session)
            return
        except DBAPIError as error:
            sqlstate = getattr(error.orig, "sqlstate", None)
            if sqlstate not in RETRIED or attempt == ATTEMPTS:
                raise
            print(f"retrying after {sqlstate}", file=sys.stderr)
            time.sleep(0.1 * 2**attempt)


def named(session: Session, name: str) -> Person | None:
    return session.scalar(select(Person).where(Person.doc["name"].astext == name))


def create(session: Session) -> None:
    session.execute(text("SELECT ring.create_collection('people', key => '{name}')"))


def add(session: Session) -> None:
    if named(session, "Ada") is None:
        session.add(Person(doc={"name": "Ada", "born": 1815}))


def update(session: Session) -> None:
    if ada := named(session, "Ada"):
        ada.doc["city"] = "London"


def read(session: Session) -> None:
    if ada := named(session, "Ada"):
        print(ada.doc["name"], ada.doc["born"], ada.doc["city"])


if __name__ == "__main__":
    # The ping replaces a pooled connection whose node has gone.
    engine = create_engine(sys.argv[1], pool_pre_ping=True)
    for step in (create, add, update, read):
        transact(engine, step)
