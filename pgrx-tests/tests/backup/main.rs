//! Dumps, physical backups, standbys and `pg_upgrade`, with PostgreSQL's own programs.

mod catching_up;
mod displaced;
mod dumping;
mod physical;
mod privileges;
mod restoring;
mod sample;
mod selecting;
mod standby;
mod support;
mod sweeping;
mod upgrade;
