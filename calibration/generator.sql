CREATE TABLE plugs (WATERMARK FOR ts AS ts) WITH (connector = 'smart_plugs', seconds = '100');
SELECT ts, value, plug_id, house_id FROM plugs;
