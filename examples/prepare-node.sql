-- What each server needs once, besides shared_preload_libraries and a passfile that holds this password.
CREATE EXTENSION pg_ring;

\set ECHO none
\getenv peer_password PEER_PASSWORD
\echo 'ALTER ROLE ring_peer LOGIN PASSWORD ''...'';'
ALTER ROLE ring_peer LOGIN PASSWORD :'peer_password';
\set ECHO queries

\set address 'host=' :HOST ' port=' :PORT
