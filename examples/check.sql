-- Ends the tour with an error unless :condition is true, or becomes so within 30 seconds.
\set ECHO none
SET tour.condition = :'condition';
DO $$
DECLARE
    holds boolean;
BEGIN
    FOR attempt IN 1..300 LOOP
        EXECUTE 'SELECT ' || current_setting('tour.condition') INTO holds;
        IF holds THEN
            RETURN;
        END IF;
        COMMIT;
        PERFORM pg_sleep(0.1);
    END LOOP;
    RAISE 'the tour expected: %', current_setting('tour.condition');
END
$$;
\set ECHO queries
