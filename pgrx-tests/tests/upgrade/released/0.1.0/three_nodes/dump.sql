--
-- PostgreSQL database dump
--


-- Dumped from database version 15.20 (Debian 15.20-0+deb12u1)
-- Dumped by pg_dump version 15.20 (Debian 15.20-0+deb12u1)

SET statement_timeout = 0;
SET lock_timeout = 0;
SET idle_in_transaction_session_timeout = 0;
SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
SET xmloption = content;
SET client_min_messages = warning;
SET row_security = off;

--
-- Name: ring; Type: SCHEMA; Schema: -; Owner: postgres
--

CREATE SCHEMA ring;


ALTER SCHEMA ring OWNER TO postgres;

--
-- Name: pg_ring; Type: EXTENSION; Schema: -; Owner: -
--

CREATE EXTENSION IF NOT EXISTS pg_ring WITH SCHEMA ring;


--
-- Name: EXTENSION pg_ring; Type: COMMENT; Schema: -; Owner: 
--

COMMENT ON EXTENSION pg_ring IS 'a masterless, replicated document store';


--
-- Name: docs; Type: FOREIGN TABLE; Schema: public; Owner: postgres
--

CREATE FOREIGN TABLE public.docs (
    id uuid,
    doc jsonb,
    expires_at timestamp with time zone
)
SERVER pg_ring;


ALTER FOREIGN TABLE public.docs OWNER TO postgres;

--
-- Name: load; Type: FOREIGN TABLE; Schema: public; Owner: postgres
--

CREATE FOREIGN TABLE public.load (
    id uuid,
    doc jsonb,
    expires_at timestamp with time zone
)
SERVER pg_ring;


ALTER FOREIGN TABLE public.load OWNER TO postgres;

--
-- Name: our_collections; Type: VIEW; Schema: public; Owner: postgres
--

CREATE VIEW public.our_collections AS
 SELECT collections.schema,
    collections.name,
    collections.replicas,
    collections.created_by,
    collections.key,
    collections.partition_by,
    collections.on_duplicate,
    collections.ttl,
    collections.dc_replicas
   FROM ring.collections;


ALTER TABLE public.our_collections OWNER TO postgres;

--
-- Name: our_health; Type: VIEW; Schema: public; Owner: postgres
--

CREATE VIEW public.our_health AS
 SELECT health.name,
    health.ok,
    health.detail,
    health.hint
   FROM ring.health;


ALTER TABLE public.our_health OWNER TO postgres;

--
-- Name: our_jobs; Type: VIEW; Schema: public; Owner: postgres
--

CREATE VIEW public.our_jobs AS
 SELECT jobs.id,
    jobs.kind,
    jobs.collection,
    jobs.state,
    jobs.done,
    jobs.total,
    jobs.errors,
    jobs.detail
   FROM ring.jobs;


ALTER TABLE public.our_jobs OWNER TO postgres;

--
-- Name: our_nodes; Type: VIEW; Schema: public; Owner: postgres
--

CREATE VIEW public.our_nodes AS
 SELECT nodes.name,
    nodes.address,
    nodes.state,
    nodes.alive,
    nodes.phi,
    nodes.share,
    nodes.backlog,
    nodes.version,
    nodes.is_self,
    nodes.error,
    nodes.dc,
    nodes.zone,
    nodes.weight
   FROM ring.nodes;


ALTER TABLE public.our_nodes OWNER TO postgres;

--
-- Name: our_references; Type: VIEW; Schema: public; Owner: postgres
--

CREATE VIEW public.our_references AS
 SELECT "references".collection,
    "references".path,
    "references".parent,
    "references".on_dangling,
    "references".grace,
    "references".missing_grace,
    "references".prefix,
    "references".copy,
    "references".paused
   FROM ring."references";


ALTER TABLE public.our_references OWNER TO postgres;

--
-- Name: our_stats; Type: VIEW; Schema: public; Owner: postgres
--

CREATE VIEW public.our_stats AS
 SELECT stats.kind,
    stats.requests,
    stats.errors,
    stats.conflicts,
    stats.read_repairs,
    stats.total_ms,
    stats.mean_ms,
    stats.p50_ms,
    stats.p99_ms
   FROM ring.stats;


ALTER TABLE public.our_stats OWNER TO postgres;

--
-- Name: our_sweep_log; Type: VIEW; Schema: public; Owner: postgres
--

CREATE VIEW public.our_sweep_log AS
 SELECT sweep_log.collection,
    sweep_log.id,
    sweep_log.path,
    sweep_log.action,
    sweep_log.targets,
    sweep_log.reason,
    sweep_log.doc,
    sweep_log.swept_at,
    sweep_log.undone_at
   FROM ring.sweep_log;


ALTER TABLE public.our_sweep_log OWNER TO postgres;

--
-- Name: posts; Type: FOREIGN TABLE; Schema: public; Owner: postgres
--

CREATE FOREIGN TABLE public.posts (
    id uuid,
    doc jsonb,
    expires_at timestamp with time zone
)
SERVER pg_ring;


ALTER FOREIGN TABLE public.posts OWNER TO postgres;

--
-- Name: sessions; Type: FOREIGN TABLE; Schema: public; Owner: postgres
--

CREATE FOREIGN TABLE public.sessions (
    id uuid,
    doc jsonb,
    expires_at timestamp with time zone
)
SERVER pg_ring;


ALTER FOREIGN TABLE public.sessions OWNER TO postgres;

--
-- Name: spare; Type: FOREIGN TABLE; Schema: public; Owner: postgres
--

CREATE FOREIGN TABLE public.spare (
    id uuid,
    doc jsonb,
    expires_at timestamp with time zone
)
SERVER pg_ring;


ALTER FOREIGN TABLE public.spare OWNER TO postgres;

--
-- Name: tagged; Type: VIEW; Schema: public; Owner: postgres
--

CREATE VIEW public.tagged AS
 SELECT docs.id,
    (docs.doc -> 'tags'::text) AS tags
   FROM public.docs
  WHERE (docs.doc ? 'tags'::text);


ALTER TABLE public.tagged OWNER TO postgres;

--
-- Name: titles; Type: VIEW; Schema: public; Owner: postgres
--

CREATE VIEW public.titles AS
 SELECT (posts.doc ->> 'title'::text) AS title,
    (ring.get('public.docs'::regclass, docs.id) -> 'n'::text) AS n
   FROM (public.posts
     JOIN public.docs ON ((docs.id = ((posts.doc ->> 'about'::text))::uuid)));


ALTER TABLE public.titles OWNER TO postgres;

--
-- Name: users; Type: FOREIGN TABLE; Schema: public; Owner: postgres
--

CREATE FOREIGN TABLE public.users (
    id uuid,
    doc jsonb,
    expires_at timestamp with time zone
)
SERVER pg_ring;


ALTER FOREIGN TABLE public.users OWNER TO postgres;

--
-- Data for Name: dump; Type: TABLE DATA; Schema: ring; Owner: postgres
--

COPY ring.dump (format, entry, doc) FROM stdin;
1	{"begin":{"collection":6727475109109576973,"identity":{"key":[],"partition_by":[]}}}	\N
1	{"document":{"collection":6727475109109576973,"id":"00000000-0000-0000-0000-000000000002","time":1798884684363256}}	{"see": ["00000000-0000-0000-0000-000000000002"], "about": "00000000-0000-0000-0000-000000000001", "title": "é\\"\\\\"}
1	{"document":{"collection":6727475109109576973,"id":"00000000-0000-0000-0000-000000000001","time":1798884685696037,"death":"swept"}}	{"about": "00000000-0000-0000-0000-000000000003"}
1	{"begin":{"collection":17497968892023085916,"identity":{"key":[],"partition_by":[]}}}	\N
1	{"document":{"collection":17497968892023085916,"id":"00000000-0000-0000-0000-000000000006","time":1798884685874564}}	{"n": 6, "log": [[1], [1]], "tags": ["y"]}
1	{"document":{"collection":17497968892023085916,"id":"00000000-0000-0000-0000-000000000003","time":1798884684375044,"death":"deleted"}}	\N
1	{"document":{"collection":17497968892023085916,"id":"00000000-0000-0000-0000-000000000005","time":1798884686572929}}	{"n": 5, "hits": 122.5}
1	{"document":{"collection":17497968892023085916,"id":"00000000-0000-0000-0000-000000000009","time":1798884690043176}}	{"n": 9, "from": "a hint"}
1	{"document":{"collection":17497968892023085916,"id":"00000000-0000-0000-0000-00000000000a","time":1798884690718585}}	{"n": 10, "from": "the outbox"}
1	{"document":{"collection":17497968892023085916,"id":"00000000-0000-0000-0000-000000000002","time":1798884684305917}}	{"n": 2, "kept": true, "added": null, "changed": 2}
1	{"document":{"collection":17497968892023085916,"id":"00000000-0000-0000-0000-000000000007","time":1798884684313728}}	{"n": 7}
1	{"document":{"collection":17497968892023085916,"id":"00000000-0000-0000-0000-000000000004","time":1798884684272851}}	{"n": "no number"}
1	{"document":{"collection":17497968892023085916,"id":"00000000-0000-0000-0000-000000000008","time":1798884684272852,"migrated_by":18}}	{"n": 8, "new": "form"}
1	{"document":{"collection":17497968892023085916,"id":"00000000-0000-0000-0000-000000000001","time":1798884684272853}}	{"n": 1, "deep": {"a": [null]}, "name": "é\\"\\\\", "exact": [12345678901234567890.123456789000, -0.10]}
1	{"begin":{"collection":17686346989842396863,"identity":{"key":[],"partition_by":[]}}}	\N
1	{"document":{"collection":17686346989842396863,"id":"00000000-0000-0000-0000-000000000003","time":1798884684344076,"expires_at":10413792000000000}}	{"is": "prolonged"}
1	{"document":{"collection":17686346989842396863,"id":"00000000-0000-0000-0000-000000000002","time":1798884684330388}}	{"is": "lasting"}
1	{"document":{"collection":17686346989842396863,"id":"00000000-0000-0000-0000-000000000001","time":1798884684330389,"expires_at":4909284684329264}}	{"is": "usual"}
1	{"begin":{"collection":15881830182968759510,"identity":{"key":[["org"],["login"]],"partition_by":[["org"]]}}}	\N
1	{"document":{"collection":15881830182968759510,"id":"c2ad398c-6818-88cb-910f-e9125a0f157e","time":1798884684325967}}	{"org": "1", "login": true}
1	{"document":{"collection":15881830182968759510,"id":"c2ad398c-a2f1-8108-a9f9-206b0d3a1240","time":1798884684325969}}	{"org": 1, "login": "ada"}
1	{"begin":{"collection":8300069655760597151,"identity":{"key":[],"partition_by":[]}}}	\N
1	{"document":{"collection":8300069655760597151,"id":"00000000-0000-0000-0000-00000000000b","time":1798884688204222}}	{"n": 0, "log": [], "hits": 0, "register": 11}
1	{"document":{"collection":8300069655760597151,"id":"00000000-0000-0000-0000-000000000006","time":1798884688180250}}	{"n": 0, "log": [], "hits": 0, "register": 6}
1	{"document":{"collection":8300069655760597151,"id":"00000000-0000-0000-0000-00000000000c","time":1798884688209269}}	{"n": 0, "log": [], "hits": 0, "register": 12}
1	{"document":{"collection":8300069655760597151,"id":"00000000-0000-0000-0000-000000000003","time":1798884688167343}}	{"n": 0, "log": [], "hits": 0, "register": 3}
1	{"document":{"collection":8300069655760597151,"id":"00000000-0000-0000-0000-000000000005","time":1798884688172082}}	{"n": 0, "log": [], "hits": 0, "register": 5}
1	{"document":{"collection":8300069655760597151,"id":"00000000-0000-0000-0000-000000000009","time":1798884688195229}}	{"n": 0, "log": [], "hits": 0, "register": 9}
1	{"document":{"collection":8300069655760597151,"id":"00000000-0000-0000-0000-00000000000a","time":1798884688198264}}	{"n": 0, "log": [], "hits": 0, "register": 10}
1	{"document":{"collection":8300069655760597151,"id":"00000000-0000-0000-0000-000000000002","time":1798884688159767}}	{"n": 0, "log": [], "hits": 0, "register": 2}
1	{"document":{"collection":8300069655760597151,"id":"00000000-0000-0000-0000-000000000000","time":1798884688144205}}	{"n": 0, "log": [], "hits": 0, "register": 0}
1	{"document":{"collection":8300069655760597151,"id":"00000000-0000-0000-0000-000000000007","time":1798884688185915}}	{"n": 0, "log": [], "hits": 0, "register": 7}
1	{"document":{"collection":8300069655760597151,"id":"00000000-0000-0000-0000-000000000004","time":1798884688169972}}	{"n": 0, "log": [], "hits": 0, "register": 4}
1	{"document":{"collection":8300069655760597151,"id":"00000000-0000-0000-0000-000000000008","time":1798884688188702}}	{"n": 0, "log": [], "hits": 0, "register": 8}
1	{"document":{"collection":8300069655760597151,"id":"00000000-0000-0000-0000-000000000001","time":1798884688156167}}	{"n": 0, "log": [], "hits": 0, "register": 1}
1	{"begin":{"collection":11236141791098494592,"identity":{"key":[],"partition_by":[]}}}	\N
1	{"begin":{"collection":6427990645485005231,"identity":{"key":[],"partition_by":[]}}}	\N
1	{"begin":{"collection":15854901253575873722,"identity":{"key":[],"partition_by":[]}}}	\N
1	{"begin":{"collection":11802450596448754253,"identity":{"key":[],"partition_by":[]}}}	\N
1	{"begin":{"collection":16171105683124831533,"identity":{"key":[],"partition_by":[]}}}	\N
1	{"begin":{"collection":14385379351328373821,"identity":{"key":[],"partition_by":[]}}}	\N
1	{"begin":{"collection":10528240150332145984,"identity":{"key":[],"partition_by":[]}}}	\N
1	{"document":{"collection":10528240150332145984,"id":"c4cb858c-c628-836a-abc9-fbfda898e37c","time":1798884685721057,"expires_at":3946368332729626}}	{"id": "00000000-0000-0000-0000-000000000002", "doc": {"see": ["00000000-0000-0000-0000-000000000002", "00000000-0000-0000-0000-000000000003"], "about": "00000000-0000-0000-0000-000000000001", "title": "é\\"\\\\"}, "path": "see[]", "action": "pull", "targets": [{"value": "\\"00000000-0000-0000-0000-000000000003\\"", "parent": "00000000-0000-0000-0000-000000000003", "reason": "deleted"}], "swept_at": 1798884685729626, "undone_at": null, "expires_at": null}
1	{"document":{"collection":10528240150332145984,"id":"e607c75f-3933-842f-a546-293b936f5f7e","time":1798884685696143,"expires_at":3946368332704741}}	{}
1	{"document":{"collection":10528240150332145984,"id":"354877f0-c525-849d-a0c4-d2afeba4220b","time":1798884685696134,"expires_at":3946368332704741}}	{"id": "00000000-0000-0000-0000-000000000001", "doc": {"about": "00000000-0000-0000-0000-000000000003"}, "path": "about", "action": "delete", "targets": [{"value": "\\"00000000-0000-0000-0000-000000000003\\"", "parent": "00000000-0000-0000-0000-000000000003", "reason": "deleted"}], "swept_at": 1798884685704741, "undone_at": null, "expires_at": null}
1	{"begin":{"collection":4100048315047567043,"identity":{"key":[],"partition_by":[]}}}	\N
1	{"begin":{"collection":18410523804805299073,"identity":{"key":[],"partition_by":[]}}}	\N
1	{"end":{"epoch":25,"collections":[{"collection":{"id":6727475109109576973,"origin":6727475109109576973,"name":{"schema":"public","table":"posts"},"owner":"postgres","definition":{"copies":{"Anywhere":3},"identity":{"key":[],"partition_by":[]},"on_duplicate":"Error","ttl":null},"declared":{"copies":{"Anywhere":3},"identity":{"key":[],"partition_by":[]},"on_duplicate":"Error","ttl":null},"indexes":[],"grants":[],"references":[{"id":16,"parent":17497968892023085916,"link":{"trail":[{"Field":"about"}],"prefix":null,"parent":{"key":[],"partition_by":[]}},"action":"delete","grace":0,"missing_grace":null,"copy":{"title":["name"]}},{"id":17,"parent":17497968892023085916,"link":{"trail":[{"Field":"see"},"Each"],"prefix":null,"parent":{"key":[],"partition_by":[]}},"action":"pull","grace":0,"missing_grace":null,"copy":{}}],"is_sweep_paused":false,"migrations":[],"ledger":null},"has_table":true,"documents":2},{"collection":{"id":17497968892023085916,"origin":17497968892023085916,"name":{"schema":"public","table":"docs"},"owner":"postgres","definition":{"copies":{"Anywhere":3},"identity":{"key":[],"partition_by":[]},"on_duplicate":"Error","ttl":null},"declared":{"copies":{"Anywhere":3},"identity":{"key":[],"partition_by":[]},"on_duplicate":"Error","ttl":null},"indexes":[{"job":14,"name":"by n","definition":{"columns":"USING btree ((((doc ->> 'n'::text))::integer))","predicate":null}}],"grants":[{"role":"reader","privilege":"SELECT","is_granted":true,"epoch":15}],"references":[],"is_sweep_paused":false,"migrations":[{"job":18,"text":"21ffd62e-410c-8aeb-a3bd-0261cd8168bc","dry_run":false,"runner":16011693289510224579,"ticket":11807187275646361716,"status":"Done"}],"ledger":null},"has_table":true,"documents":10},{"collection":{"id":17686346989842396863,"origin":17686346989842396863,"name":{"schema":"public","table":"sessions"},"owner":"postgres","definition":{"copies":{"Anywhere":3},"identity":{"key":[],"partition_by":[]},"on_duplicate":"Replace","ttl":3110400000000000},"declared":{"copies":{"Anywhere":3},"identity":{"key":[],"partition_by":[]},"on_duplicate":"Replace","ttl":3110400000000000},"indexes":[],"grants":[],"references":[],"is_sweep_paused":false,"migrations":[],"ledger":null},"has_table":true,"documents":3},{"collection":{"id":15881830182968759510,"origin":15881830182968759510,"name":{"schema":"public","table":"users"},"owner":"postgres","definition":{"copies":{"Anywhere":3},"identity":{"key":[["org"],["login"]],"partition_by":[["org"]]},"on_duplicate":"Error","ttl":null},"declared":{"copies":{"Anywhere":3},"identity":{"key":[["org"],["login"]],"partition_by":[["org"]]},"on_duplicate":"Error","ttl":null},"indexes":[],"grants":[],"references":[],"is_sweep_paused":false,"migrations":[],"ledger":null},"has_table":true,"documents":2},{"collection":{"id":8300069655760597151,"origin":8300069655760597151,"name":{"schema":"public","table":"load"},"owner":"postgres","definition":{"copies":{"Anywhere":3},"identity":{"key":[],"partition_by":[]},"on_duplicate":"Error","ttl":null},"declared":{"copies":{"Anywhere":3},"identity":{"key":[],"partition_by":[]},"on_duplicate":"Error","ttl":null},"indexes":[{"job":23,"name":"i","definition":{"columns":"USING btree ((((doc ->> 'register'::text))::integer))","predicate":null}}],"grants":[],"references":[],"is_sweep_paused":false,"migrations":[],"ledger":null},"has_table":true,"documents":13},{"collection":{"id":11236141791098494592,"origin":11236141791098494592,"name":{"schema":"public","table":"spare"},"owner":"postgres","definition":{"copies":{"Anywhere":3},"identity":{"key":[],"partition_by":[]},"on_duplicate":"Error","ttl":null},"declared":{"copies":{"Anywhere":3},"identity":{"key":[],"partition_by":[]},"on_duplicate":"Error","ttl":null},"indexes":[],"grants":[],"references":[],"is_sweep_paused":false,"migrations":[],"ledger":null},"has_table":true,"documents":0},{"collection":{"id":6427990645485005231,"origin":6427990645485005231,"name":{"schema":"public","table":"docs (put_if votes)"},"owner":"postgres","definition":{"copies":{"Anywhere":3},"identity":{"key":[],"partition_by":[]},"on_duplicate":"Error","ttl":null},"declared":{"copies":{"Anywhere":3},"identity":{"key":[],"partition_by":[]},"on_duplicate":"Error","ttl":null},"indexes":[],"grants":[],"references":[],"is_sweep_paused":false,"migrations":[],"ledger":["Votes",17497968892023085916]},"has_table":false,"documents":0},{"collection":{"id":15854901253575873722,"origin":15854901253575873722,"name":{"schema":"public","table":"posts (put_if votes)"},"owner":"postgres","definition":{"copies":{"Anywhere":3},"identity":{"key":[],"partition_by":[]},"on_duplicate":"Error","ttl":null},"declared":{"copies":{"Anywhere":3},"identity":{"key":[],"partition_by":[]},"on_duplicate":"Error","ttl":null},"indexes":[],"grants":[],"references":[],"is_sweep_paused":false,"migrations":[],"ledger":["Votes",6727475109109576973]},"has_table":false,"documents":0},{"collection":{"id":11802450596448754253,"origin":11802450596448754253,"name":{"schema":"public","table":"sessions (put_if votes)"},"owner":"postgres","definition":{"copies":{"Anywhere":3},"identity":{"key":[],"partition_by":[]},"on_duplicate":"Error","ttl":null},"declared":{"copies":{"Anywhere":3},"identity":{"key":[],"partition_by":[]},"on_duplicate":"Error","ttl":null},"indexes":[],"grants":[],"references":[],"is_sweep_paused":false,"migrations":[],"ledger":["Votes",17686346989842396863]},"has_table":false,"documents":0},{"collection":{"id":16171105683124831533,"origin":16171105683124831533,"name":{"schema":"public","table":"users (put_if votes)"},"owner":"postgres","definition":{"copies":{"Anywhere":3},"identity":{"key":[],"partition_by":[]},"on_duplicate":"Error","ttl":null},"declared":{"copies":{"Anywhere":3},"identity":{"key":[],"partition_by":[]},"on_duplicate":"Error","ttl":null},"indexes":[],"grants":[],"references":[],"is_sweep_paused":false,"migrations":[],"ledger":["Votes",15881830182968759510]},"has_table":false,"documents":0},{"collection":{"id":14385379351328373821,"origin":14385379351328373821,"name":{"schema":"public","table":"posts (sweep notes)"},"owner":"postgres","definition":{"copies":{"Anywhere":3},"identity":{"key":[],"partition_by":[]},"on_duplicate":"Error","ttl":null},"declared":{"copies":{"Anywhere":3},"identity":{"key":[],"partition_by":[]},"on_duplicate":"Error","ttl":null},"indexes":[],"grants":[],"references":[],"is_sweep_paused":false,"migrations":[],"ledger":["Notes",6727475109109576973]},"has_table":false,"documents":0},{"collection":{"id":10528240150332145984,"origin":10528240150332145984,"name":{"schema":"public","table":"posts (sweep log)"},"owner":"postgres","definition":{"copies":{"Anywhere":3},"identity":{"key":[],"partition_by":[]},"on_duplicate":"Error","ttl":null},"declared":{"copies":{"Anywhere":3},"identity":{"key":[],"partition_by":[]},"on_duplicate":"Error","ttl":null},"indexes":[],"grants":[],"references":[],"is_sweep_paused":false,"migrations":[],"ledger":["Log",6727475109109576973]},"has_table":false,"documents":3},{"collection":{"id":4100048315047567043,"origin":4100048315047567043,"name":{"schema":"public","table":"load (put_if votes)"},"owner":"postgres","definition":{"copies":{"Anywhere":3},"identity":{"key":[],"partition_by":[]},"on_duplicate":"Error","ttl":null},"declared":{"copies":{"Anywhere":3},"identity":{"key":[],"partition_by":[]},"on_duplicate":"Error","ttl":null},"indexes":[],"grants":[],"references":[],"is_sweep_paused":false,"migrations":[],"ledger":["Votes",8300069655760597151]},"has_table":false,"documents":0},{"collection":{"id":18410523804805299073,"origin":18410523804805299073,"name":{"schema":"public","table":"spare (put_if votes)"},"owner":"postgres","definition":{"copies":{"Anywhere":3},"identity":{"key":[],"partition_by":[]},"on_duplicate":"Error","ttl":null},"declared":{"copies":{"Anywhere":3},"identity":{"key":[],"partition_by":[]},"on_duplicate":"Error","ttl":null},"indexes":[],"grants":[],"references":[],"is_sweep_paused":false,"migrations":[],"ledger":["Votes",11236141791098494592]},"has_table":false,"documents":0}]}}	\N
\.


--
-- Name: TABLE docs; Type: ACL; Schema: public; Owner: postgres
--

GRANT SELECT ON TABLE public.docs TO reader;


--
-- PostgreSQL database dump complete
--


