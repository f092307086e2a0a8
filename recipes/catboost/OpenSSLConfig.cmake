# An empty OpenSSL, for the build that makes only the code generators.
if(NOT TARGET openssl::openssl)
  add_library(openssl::openssl INTERFACE IMPORTED)
endif()
