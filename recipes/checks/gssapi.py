"""Have Kerberos parse and export a name."""

import gssapi

name = gssapi.Name("someone@EXAMPLE.ORG", gssapi.NameType.kerberos_principal)
assert name.canonicalize(gssapi.MechType.kerberos).export().endswith(b"someone@EXAMPLE.ORG")
