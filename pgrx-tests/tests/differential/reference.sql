-- What the document functions mean, in terms of a plain table.
CREATE SCHEMA ring;

CREATE FUNCTION ring.get(c regclass, id uuid, OUT doc jsonb) LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE format('SELECT doc FROM %s WHERE id = $1', c) INTO doc USING id;
END $$;

CREATE FUNCTION ring.put(c regclass, id uuid, doc jsonb) RETURNS uuid LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE format('INSERT INTO %s VALUES ($1, $2) ON CONFLICT (id) DO UPDATE SET doc = $2', c)
        USING id, doc;
    RETURN id;
END $$;

CREATE FUNCTION ring.patch(c regclass, id uuid, fields jsonb = '{}', unset text[] = '{}')
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF ring.get(c, id) IS NULL THEN
        RAISE no_data_found;
    END IF;
    EXECUTE format('UPDATE %s SET doc = (doc || $2) - $3 WHERE id = $1', c) USING id, fields, unset;
END $$;

CREATE FUNCTION ring.delete(c regclass, id uuid) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE format('DELETE FROM %s WHERE id = $1', c) USING id;
END $$;

-- A collection with a key derives a missing id.
CREATE FUNCTION derive_id() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    NEW.id := (SELECT id FROM ids WHERE collection = TG_TABLE_NAME AND k = (NEW.doc->>'k')::int);
    RETURN NEW;
END $$;
