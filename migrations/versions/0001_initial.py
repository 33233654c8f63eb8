"""Create the tables, functions and views."""

from pathlib import Path

from alembic import op
from sqlalchemy import DDL

revision = "0001"
down_revision = None

SQL = Path(__file__).parents[1] / "sql" / revision
# Each comes after those whose types it uses.
FILES = (
    *("tables", "limits", "prices", "requests", "enqueue", "admission", "breakers", "gates"),
    *("lines", "work", "claim", "remote", "peers", "events", "settle", "stop", "erase", "waiting"),
    *("webhooks", "config", "views", "unanswered", "minutes", "restore", "pin"),
)


def run(name: str) -> None:
    # DDL takes no colon for a bind parameter, as plain text would, but it expands percent signs.
    sql = (SQL / f"{name}.sql").read_text(encoding="utf-8")
    op.execute(DDL(sql.replace("%", "%%")))  # type: ignore[no-untyped-call]


def upgrade() -> None:
    op.execute("SET LOCAL search_path = orchestrator")
    for name in FILES:
        run(name)


def downgrade() -> None:
    op.execute("SET LOCAL search_path = orchestrator")
    run("drop")
