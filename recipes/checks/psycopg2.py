"""Have libpq parse an address."""

from psycopg2.extensions import parse_dsn

assert parse_dsn("postgresql://a%20b@/shop") == {"user": "a b", "dbname": "shop"}
