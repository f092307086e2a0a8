"""Have libldap parse a distinguished name."""

import ldap.dn

parts = ldap.dn.str2dn(r"cn=a\2Cb,dc=example")
assert [part[0][:2] for part in parts] == [("cn", "a,b"), ("dc", "example")]
