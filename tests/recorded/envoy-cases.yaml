# The sidecar must answer these requests as Envoy does. tests/current/envoy.rs sends them through both, and records
# Envoy's answers in envoy-answers.json. tests/src/layer_seven/http_app.rs says how a request's headers steer the app.
apps: {v1: api, v2: api, admin: admin, vault: vault, ledger: ledger, office: office}

entries:
  - {Kind: proxy-defaults, Name: global, Config: {protocol: http}}
  - {Kind: service-defaults, Name: ledger, Protocol: grpc}
  - {Kind: service-defaults, Name: ledger-retried, Protocol: grpc}
  # The cases make apps fail on purpose, which must not get them ejected.
  - Kind: service-defaults
    Name: web
    Protocol: http
    UpstreamConfig: {Defaults: {PassiveHealthCheck: {MaxFailures: 1000}}}
  - Kind: service-resolver
    Name: api
    DefaultSubset: v1
    Subsets:
      v1: {Filter: Service.Meta.version == v1}
      v2: {Filter: Service.Meta.version == v2}
      both: {Filter: Service.Meta.version != none}
      gone: {Filter: Service.Meta.version == gone}
    Failover: {gone: {ServiceSubset: v2}}
    LoadBalancer:
      Policy: ring_hash
      HashPolicies:
        - {Field: header, FieldValue: x-user, Terminal: true}
        - {Field: query_parameter, FieldValue: user, Terminal: true}
        - {Field: cookie, FieldValue: user}
  - {Kind: service-resolver, Name: moved, Redirect: {Service: admin}}
  - {Kind: service-resolver, Name: moved-to-subset, Redirect: {Service: api, ServiceSubset: v2}}
  - {Kind: service-resolver, Name: empty, Failover: {"*": {Service: admin}}}
  - {Kind: service-resolver, Name: hashed, Redirect: {Service: api, ServiceSubset: both}}
  - {Kind: service-resolver, Name: failing-over, Redirect: {Service: api, ServiceSubset: gone}}
  - Kind: service-resolver
    Name: vault
    RequestTimeout: 3s
    LoadBalancer:
      Policy: maglev
      HashPolicies: [{Field: cookie, FieldValue: sticky, CookieConfig: {TTL: 90s, Path: /open}}]
  - Kind: service-splitter
    Name: split
    Splits:
      - Weight: 50
        Service: api
        ServiceSubset: v1
        RequestHeaders: {Set: {x-case-leg: stable, x-case-order: split}}
      - Weight: 50
        Service: api
        ServiceSubset: v2
        RequestHeaders: {Set: {x-case-leg: canary}}
        ResponseHeaders: {Add: {x-case-canary: "yes"}}
      - {Weight: 0, Service: admin}
  - Kind: service-router
    Name: routed
    Routes:
      - {Match: {HTTP: {PathExact: /exact}}, Destination: {Service: admin}}
      - {Match: {HTTP: {PathPrefix: /pre}}, Destination: {Service: admin}}
      - {Match: {HTTP: {PathRegex: '/item/[0-9]+'}}, Destination: {Service: admin}}
      - {Match: {HTTP: {PathExact: /old}}, Destination: {Service: admin, PrefixRewrite: /new}}
      - {Match: {HTTP: {PathPrefix: /v1}}, Destination: {Service: admin, PrefixRewrite: /}}
      - {Match: {HTTP: {PathPrefix: /method, Methods: [PUT, DELETE]}}, Destination: {Service: admin}}
      - {Match: {HTTP: {Header: [{Name: X-Exact, Exact: "a,b"}]}}, Destination: {Service: admin}}
      - {Match: {HTTP: {Header: [{Name: x-prefix, Prefix: ab}]}}, Destination: {Service: admin}}
      - {Match: {HTTP: {Header: [{Name: x-suffix, Suffix: yz}]}}, Destination: {Service: admin}}
      - {Match: {HTTP: {Header: [{Name: x-regex, Regex: "b+|c"}]}}, Destination: {Service: admin}}
      - {Match: {HTTP: {Header: [{Name: x-present, Present: true}]}}, Destination: {Service: admin}}
      - {Match: {HTTP: {Header: [{Name: x-not, Exact: a, Invert: true}]}}, Destination: {Service: admin}}
      - Match: {HTTP: {PathExact: /absent, Header: [{Name: x-absent, Present: true, Invert: true}]}}
        Destination: {Service: admin}
      - Match: {HTTP: {PathExact: /host, Header: [{Name: ":authority", Exact: shop.test}]}}
        Destination: {Service: admin}
      - {Match: {HTTP: {QueryParam: [{Name: exact, Exact: "a b"}]}}, Destination: {Service: admin}}
      - {Match: {HTTP: {QueryParam: [{Name: first, Exact: a}]}}, Destination: {Service: admin}}
      - {Match: {HTTP: {QueryParam: [{Name: regex, Regex: "[0-9]+"}]}}, Destination: {Service: admin}}
      - {Match: {HTTP: {QueryParam: [{Name: present, Present: true}]}}, Destination: {Service: admin}}
      - Match: {HTTP: {PathExact: /headers}}
        Destination:
          Service: admin
          RequestHeaders:
            Remove: [x-case-removed]
            Add: {x-case-added: second}
            Set: {x-case-set: "100%%"}
          ResponseHeaders: {Remove: [x-case-of-app], Set: {x-case-route: headers}}
      - Match: {HTTP: {PathExact: /split}}
        Destination: {Service: split, RequestHeaders: {Set: {x-case-order: route}}}
      - {Match: {HTTP: {PathExact: /nowhere}}, Destination: {Service: nobody}}
      - {Match: {HTTP: {PathExact: /timeout}}, Destination: {Service: admin, RequestTimeout: 200ms}}
      - {Match: {HTTP: {PathExact: /idle}}, Destination: {Service: admin, IdleTimeout: 200ms}}
      - Match: {HTTP: {PathExact: /retry-codes}}
        Destination: {Service: admin, NumRetries: 2, RetryOnStatusCodes: [418]}
      - {Match: {HTTP: {PathExact: /retry-5xx}}, Destination: {Service: admin, RetryOn: [5xx]}}
      - {Match: {HTTP: {PathExact: /retry-gateway}}, Destination: {Service: admin, RetryOn: [gateway-error]}}
      - {Match: {HTTP: {PathExact: /retry-4xx}}, Destination: {Service: admin, RetryOn: [retriable-4xx]}}
      - {Match: {HTTP: {PathExact: /retry-count}}, Destination: {Service: admin, NumRetries: 3}}
      - {Match: {HTTP: {PathPrefix: /}}, Destination: {Service: api}}
  - Kind: service-router
    Name: ledger-retried
    Routes: [{Match: {HTTP: {PathPrefix: /}}, Destination: {Service: ledger, RetryOn: [resource-exhausted]}}]
  - Kind: service-intentions
    Name: vault
    Sources:
      - {Name: "*", Action: deny}
      - Name: web
        Permissions:
          - {Action: deny, HTTP: {PathPrefix: /open/secret}}
          - {Action: allow, HTTP: {PathPrefix: /open}}
          - {Action: allow, HTTP: {PathExact: /write, Methods: [POST]}}
          - {Action: allow, HTTP: {PathRegex: '/user/[a-z]+', Header: [{Name: x-role, Exact: admin}]}}
          - {Action: deny, HTTP: {PathRegex: '/(write|user).*'}}
  - Kind: service-intentions
    Name: ledger
    Sources:
      - {Name: intruder, Action: deny}
      - {Name: web, Permissions: [{Action: deny, HTTP: {PathExact: /ledger.Books/Erase}}]}
  # The private key that has signed the tokens below was not kept.
  - Kind: jwt-provider
    Name: login
    Issuer: login
    Audiences: [shop]
    Forwarding: {HeaderName: x-case-claims}
    JSONWebKeySet: {Local: {JWKS: eyJrZXlzIjpbeyJrdHkiOiJSU0EiLCJraWQiOiJvbmUiLCJhbGciOiJSUzI1NiIsIm4iOiJ0Zkk4aC01QS1sdDQxZVltd0R0NnR2QXVGVHJrUU9KWXFGYlZkaHFGT3IxeTc3Rkc1V2VXa0xzZFpmVmlldUVzZlB0SmJRdl82WkkyMVZnM0c0VUVHeTdTalo3MGlDRkdhR3A1MU5KNGtfRGJMTVlERDJvVkNNbWFtTzZIRzYxZnh1dG1uYzBqd1hHUm92Q25fSWswdkprX2JDbU1VRVBKbmQ2dTF1bF9aUV9WUTFVclBnQTVNaGJMWHkwNUlLRVg0d2pSWXVqb1IySGZGX1M1ckVHVHFNaEFRVl9pdEtlai0yc2kzbnNUV1RYSHVZTS1GTklmTVpEclM3VzV0Z1I0a1JvajEyUTlKeHU1cE1kWGlKeUhPMUFOQ1hsNFhvRDl0Z2VQc1lULWhUWXUtYzFGVFlFTjI5VEFOVVlMWXotVkhoeWRSUnpxUXB3TmZLWEJaemI0TlEiLCJlIjoiQVFBQiJ9XX0=}}
  # The default policy here is allow, so only a rule that denies shows whether a token has counted.
  - Kind: service-intentions
    Name: office
    Sources:
      - Name: web
        Permissions:
          - Action: deny
            HTTP: {PathPrefix: /admin}
            JWT: {Providers: [{Name: login, VerifyClaims: [{Path: [user, role], Value: admin}]}]}
          - {Action: allow, HTTP: {PathPrefix: /user}, JWT: {Providers: [{Name: login}]}}
          - {Action: deny, HTTP: {PathRegex: '/(admin|user).*'}}

requests:
  - name: a request arrives as it was sent
    to: admin
    send: POST /a%2Fb//c?d=e%20f
    body_length: 70000
    headers: [[x-case-twice, one], [x-case-twice, two], [traceparent, 00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01]]
  - {name: an HTTP/2 caller reaches an http service, to: admin, send: PUT /two, http_2: true, body_length: 70000}
  - {name: hop-by-hop headers end at the proxy, to: admin, send: GET /, headers: [[connection, "keep-alive, x-case-hop"], [x-case-hop, "1"], [keep-alive, timeout=5]]}
  - {name: a request id and a protocol are kept, to: admin, send: GET /, headers: [[x-request-id, own], [x-forwarded-proto, https]]}
  - {name: a forged certificate header is removed, to: admin, send: GET /, headers: [[x-forwarded-client-cert, URI=spiffe://x/svc/root]]}
  - {name: the app's own error passes, to: admin, send: GET /, headers: [[x-status, "503"]]}
  - {name: HEAD has no body, to: admin, send: HEAD /, repeat: 1}

  - {name: an exact path, to: routed, send: "GET /exact?q=1"}
  - {name: an exact path is no prefix, to: routed, send: GET /exact/more}
  - {name: a prefix is bytes, to: routed, send: GET /prefix}
  - {name: a prefix has a case, to: routed, send: GET /Prefix}
  - {name: a path's regex, to: routed, send: "GET /item/42?q=1"}
  - {name: a path's regex matches it whole, to: routed, send: GET /item/42/parts}
  - {name: an exact path is rewritten, to: routed, send: "GET /old?q=1"}
  - {name: a prefix is rewritten literally, to: routed, send: "GET /v1/x?q=1"}
  - {name: a prefix is rewritten in HTTP/2, to: routed, send: GET /v1x, http_2: true}
  - {name: a listed method, to: routed, send: DELETE /method}
  - {name: another method, to: routed, send: GET /method}
  - {name: a header's exact value, to: routed, send: GET /, headers: [[x-exact, "a,b"]]}
  - {name: a repeated header is not joined, to: routed, send: GET /, headers: [[x-exact, a], [x-exact, b]]}
  - {name: one line of a repeated header matches, to: routed, send: GET /, headers: [[x-exact, c], [x-exact, "a,b"]]}
  - {name: one line of a repeated header fails an inverted test, to: routed, send: GET /, headers: [[x-not, b], [x-not, a]]}
  - {name: a header's value has a case, to: routed, send: GET /, headers: [[x-exact, "A,b"]]}
  - {name: a header's prefix, to: routed, send: GET /, headers: [[x-prefix, abc]]}
  - {name: a header's suffix, to: routed, send: GET /, headers: [[x-suffix, xyz]]}
  - {name: a header's suffix is no prefix, to: routed, send: GET /, headers: [[x-suffix, yzx]]}
  - {name: a header's regex, to: routed, send: GET /, headers: [[x-regex, bbb]]}
  - {name: a header's regex matches it whole, to: routed, send: GET /, headers: [[x-regex, bbc]]}
  - {name: an empty header is present, to: routed, send: GET /, headers: [[x-present, ""]]}
  - {name: an inverted test, to: routed, send: GET /, headers: [[x-not, b]]}
  - {name: an inverted test that fails, to: routed, send: GET /, headers: [[x-not, a]]}
  - {name: an absent header fails an inverted test, to: routed, send: GET /}
  - {name: a header that must be absent, to: routed, send: GET /absent}
  - {name: a header that is not absent, to: routed, send: GET /absent, headers: [[x-absent, "1"]]}
  - {name: the authority in HTTP/1.1, to: routed, send: GET /host}
  - {name: the authority in HTTP/2, to: routed, send: GET /host, http_2: true}
  - {name: a parameter is not decoded, to: routed, send: "GET /?exact=a%20b"}
  - {name: a parameter's first value, to: routed, send: "GET /?first=a&first=b"}
  - {name: a parameter's second value, to: routed, send: "GET /?first=b&first=a"}
  - {name: a parameter's regex, to: routed, send: "GET /?x=1&regex=42"}
  - {name: a parameter without a value is present, to: routed, send: "GET /?present"}
  - {name: a route changes headers, to: routed, send: GET /headers, headers: [[x-case-removed, "1"], [x-case-added, first], [x-case-set, old]]}
  - {name: a split changes headers before its route, to: routed, send: GET /split, repeat: 60}
  - {name: a target without instances, to: routed, send: GET /nowhere}
  - {name: a route's request timeout, to: routed, send: GET /timeout, headers: [[x-hold, "1"]]}
  - {name: a route's idle timeout, to: routed, send: GET /idle, headers: [[x-hold, "1"]]}
  - {name: a resolver's request timeout, to: vault, send: GET /open, headers: [[x-hold, "1"], [cookie, sticky=1]]}

  - {name: a retry sends the body again, to: routed, send: POST /retry-codes, body_length: 300000, headers: [[x-status, "418"], [x-fail-times, "2"]]}
  - {name: retries run out, to: routed, send: GET /retry-codes, headers: [[x-status, "418"]]}
  - {name: a large body is not retried, to: routed, send: POST /retry-codes, body_length: 3000000, headers: [[x-status, "418"]]}
  - {name: another status is not retried, to: routed, send: GET /retry-codes, headers: [[x-status, "503"]]}
  - {name: 5xx is retried once, to: routed, send: GET /retry-5xx, headers: [[x-status, "500"]]}
  - {name: 502 is a gateway error, to: routed, send: GET /retry-gateway, headers: [[x-status, "502"], [x-fail-times, "1"]]}
  - {name: 500 is no gateway error, to: routed, send: GET /retry-gateway, headers: [[x-status, "500"]]}
  - {name: 409 is retriable, to: routed, send: GET /retry-4xx, headers: [[x-status, "409"], [x-fail-times, "1"]]}
  - {name: a count alone retries nothing, to: routed, send: GET /retry-count, headers: [[x-status, "503"]]}
  - {name: a gRPC status is retried, to: ledger-retried, send: POST /ledger.Books/Read, http_2: true, headers: [[x-grpc-status, "8"], [x-fail-times, "1"]]}

  - {name: a default subset, to: api, send: GET /, repeat: 10}
  - {name: a split is drawn for each request, to: split, send: GET /, repeat: 60}
  - {name: a split is drawn for each stream, to: split, send: GET /, repeat: 60, http_2: true}
  - {name: a redirect to a service, to: moved, send: GET /}
  - {name: a redirect to a subset, to: moved-to-subset, send: GET /}
  - {name: a failover to a service, to: empty, send: GET /}
  - {name: a failover to a subset, to: failing-over, send: GET /}
  - {name: a header's hash, to: hashed, send: GET /, headers: [[x-user, ada]], repeat: 40, any_app: true}
  - {name: a parameter's hash, to: hashed, send: "GET /?user=ada", repeat: 40, any_app: true}
  - {name: a cookie's hash, to: hashed, send: GET /, headers: [[cookie, "a=b; user=ada"]], repeat: 40, any_app: true}
  - {name: without a hash any instance answers, to: hashed, send: GET /, repeat: 40, any_app: true}
  - {name: a missing cookie is set, to: vault, send: GET /open}

  - {name: an allowed prefix, to: vault, send: GET /open/door, headers: [[cookie, sticky=1]]}
  - {name: the first permission decides, to: vault, send: GET /open/secrets, headers: [[cookie, sticky=1]], repeat: 1}
  - {name: an allowed method, to: vault, send: POST /write, headers: [[cookie, sticky=1]]}
  - {name: a denied method, to: vault, send: GET /write, headers: [[cookie, sticky=1]]}
  - {name: a permission's header, to: vault, send: GET /user/ada, headers: [[cookie, sticky=1], [x-role, admin]]}
  - {name: a permission's header is missing, to: vault, send: GET /user/ada, headers: [[cookie, sticky=1]]}
  - {name: a permission's header is repeated, to: vault, send: GET /user/ada, headers: [[cookie, sticky=1], [x-role, user], [x-role, admin]]}
  - {name: the default decides and not the wildcard, to: vault, send: GET /other, headers: [[cookie, sticky=1]]}
  - {name: a wildcard denies each request, from: intruder, to: vault, send: GET /open, headers: [[cookie, sticky=1]]}
  - {name: gRPC is allowed, to: ledger, send: POST /ledger.Books/Read, http_2: true, headers: [[content-type, application/grpc], [x-grpc-status, "5"]]}
  - {name: gRPC is bridged for HTTP/1.1, to: ledger, send: POST /ledger.Books/Read, headers: [[content-type, application/grpc], [x-grpc-status, "0"]]}
  - {name: a gRPC method is denied, to: ledger, send: POST /ledger.Books/Erase, http_2: true, headers: [[content-type, application/grpc]]}
  - {name: a gRPC caller is denied, from: intruder, to: ledger, send: POST /ledger.Books/Read, http_2: true, headers: [[content-type, application/grpc]]}
  - {name: gRPC finds no instance, to: routed, send: POST /nowhere, http_2: true, headers: [[content-type, application/grpc]]}

  - name: a valid token is hidden and its claims are handed on
    to: office
    send: GET /user
    headers: [[authorization, &valid Bearer eyJhbGciOiJSUzI1NiIsImtpZCI6Im9uZSJ9.eyJpc3MiOiJsb2dpbiIsImF1ZCI6WyJzaG9wIl0sImV4cCI6NDEwMjQ0NDgwMH0.tClK4y6qE0aqLbCwKutQlZTVhYR-NUgMGXeWZqZHwTzOMCFpVk7IeC1_mZN7MmKOuiQKtede9DCClfYmFCd2-UvtuTnSS8rOaTeRO4sVzPtDYMS9h3_SwIIY2wrb7U4Yk8oqVp74Vl7nbyG5EG2k6ML0-A-J_Y5gWtAzTs4CXJr601Jie3YYY7TwpdvjjAmyMVg-E9YWNqU2Kt-A6gWj43C02tBib0EDYrJZnv8D19ZZEAJy_zG1LGacrcWqVLQ38WPoedL8BgoCVOr227MbhD-FD2Ee2piEd7GIaTE0CtQUh2NdlTTX3Dsrro4rR5iioPyZQTGivRWUOT2fkKVJhg], [x-case-claims, forged]]
  - name: a token lacks the claim
    to: office
    send: GET /admin
    headers: [[authorization, *valid]]
  - name: a token has the claim
    to: office
    send: GET /admin
    headers: [[authorization, Bearer eyJhbGciOiJSUzI1NiIsImtpZCI6Im9uZSJ9.eyJpc3MiOiJsb2dpbiIsImF1ZCI6WyJzaG9wIl0sImV4cCI6NDEwMjQ0NDgwMCwidXNlciI6eyJyb2xlIjoiYWRtaW4ifX0.YLyjPgLhfJFRZw4NHZgtMBfrFr15HIIvTpQpsKOv11Wq2mATvf8QcEXdkAOjv8l2o4xJ62tSp5VwwUqZ03t7c7mCleT7qkM9ga3JLZqfIEZM-Qj4NVI2N1lZBpglzSSykiuBooAicJte42ngFQDrcPxxCDQObQy8Us_FCcXnVWnLfSm9ZlrrDMLiG-zUuOBIRJBMagX0s0I-yacMCnxAZ9z_fxxdnCXrJIPK7Jlh0t8H2Az-0OHiOnL7gxAJpS_3Ppf-QdvbawvDYFdmmMW-zgz8r8wJcpkmKDCA7YlphqNUhpymlG2Km2gb1PWd7M2i62z4WWOVvoosxjW0VSkLiw]]
  - name: a token has expired
    to: office
    send: GET /user
    headers: [[authorization, Bearer eyJhbGciOiJSUzI1NiIsImtpZCI6Im9uZSJ9.eyJpc3MiOiJsb2dpbiIsImF1ZCI6WyJzaG9wIl0sImV4cCI6MTAwMDAwMDAwMH0.VhKzjK7zLxuJhsyf70yepQ8z99a9R1pITitrjfHHJI5IXwuSpdOu9iPMoGtHWLGqhvkdLvvkabnS5KjXOn25V-kGRqmT4ENv8RSKdJ76GAz-oN5apVSW83WPfL32a1G0dYGVjKBicBOnO3n079wmaBLI83n-zdZmWtcYNA1IvqQ2xtoZikOIqXoD8ve8ybfxMn1wuYj85i58a1tMfVJo1IdkEbp2MIkbHoy8iWeKzyIwBH79vmzB4Z-O3AenmR8UozVXV8uqBYXU1-DXqPQwCUOT8KmDAlQ1t46mlj9c3089Onfud9Eub6DTPmdhrbKIRXl5DgU8n9NzCjlAPodWIQ]]
  - name: a token is not valid yet
    to: office
    send: GET /user
    headers: [[authorization, Bearer eyJhbGciOiJSUzI1NiIsImtpZCI6Im9uZSJ9.eyJpc3MiOiJsb2dpbiIsImF1ZCI6WyJzaG9wIl0sImV4cCI6NDEwMjQ0NDgwMCwibmJmIjo0MDAwMDAwMDAwfQ.ED7Mc9EqBAElb7GWlwMrC8GHBmX_-aITgzSM-E6zLvZu7jUoNRoPzeKvfVd4gQwijait2E5I0Y7fZUUhKiv71CK0qeNX8DrU27Bp6clViuIkHhsPLqRz0l1H5_fNCASARR0YyjkpDjj82RzSUMLk0bBHquH6MUF5CtwR1XtPAm_Bu1ju5Y3DDGX_eXRHPT57aWSceTNbv9Rf9ZNdbmlNMZG2sfT_1KuCvdmh9pKNKVz0ICWcuwpzki1Z8u3mVou6fMnyb8voogEv4juYIMkBBuHomDQ4VaFWY4oMpYxpEhocbSnRd7bttJ3ddtKMAAHqPoCoAi6tLAawZ_MEZmv5Xg]]
  - name: a token is for another audience
    to: office
    send: GET /user
    headers: [[authorization, Bearer eyJhbGciOiJSUzI1NiIsImtpZCI6Im9uZSJ9.eyJpc3MiOiJsb2dpbiIsImF1ZCI6Im90aGVyIiwiZXhwIjo0MTAyNDQ0ODAwfQ.AQd9kwaUN_XoEykaR1siaSvMYGmi_P-65NUvcBQ71ZmkbXw6sbY1J99QYL_LswIhf_hoNZBuv8ZXVwfaCIHBH05OpKag2NZrFVCMOsf_PujNDzbVC-oN1buR7-7PUcscq8QCji3i73PlNtrEJiNauQW9gkiMDmouO4fsGDfzrUtolP2BKiUjcpiuEnCcHivw-WPZWNRozh-s0FOY3g-1hWd_3QHwuEYJzlahEzAlbJwMj_mIuvPoAbtDYkw-5OyIbq-8X1-eiiycnxSHfOmavPi4L5-c6sO-Ix6JG4YFYwr8WpAl3pYnLi0xpOmBPEaGLMbxpIsnhGOf053RI-zBew]]
  - name: a token is of another issuer
    to: office
    send: GET /user
    headers: [[authorization, Bearer eyJhbGciOiJSUzI1NiIsImtpZCI6Im9uZSJ9.eyJpc3MiOiJvdGhlciIsImF1ZCI6WyJzaG9wIl0sImV4cCI6NDEwMjQ0NDgwMH0.SV43O7Ga8_tAQR4LqyUe-6FdOAaxvBP0WQbS2MM6qH1i56IU9VBKh6XsiZdlhk1aKtEaR2bDemobuoFKiu57wlNG3lhchpJZ1BZZfqoRf5WA5tLoC03EdEs71anwsTaoejJB4DBEuecJ5e9CoW8hBbVCFE_2pWJMCySsTdORidJGjXkmOMcVUK4mTN2UXCIftyDbJbb2A1rmcoDVvNy9tEAn6HA_d1A99i7D8aoLn0lgNh_raTL18ViE4_luPtmrmMI3QK49B_OA5d8zXi0CSWKTAv6u9p2kF6bl5XLDwM7CNlsuZT3qmXts5AK7Px66J9f6ZXgGJb1HSaElR6_WWg]]
  - name: a token names another key
    to: office
    send: GET /user
    headers: [[authorization, Bearer eyJhbGciOiJSUzI1NiIsImtpZCI6InR3byJ9.eyJpc3MiOiJsb2dpbiIsImF1ZCI6WyJzaG9wIl0sImV4cCI6NDEwMjQ0NDgwMH0.ZutTwiXmCtGXUtunYjKO5ys1CgKhNuGONYcdrSXEUK2AC6IjPF5A-pn34pRdPWW_x4I64kQOcZo3jwzdnrVeliN8akYQzPZZySnYHGmvj-SsQUn1Ne1JD3HlUn2iOr6ra4VF6CDT26Jto7ZIH5fppN7p7rLI0YzcIzhaad_wjO79RGdxDUeNuP7fBnscuoVi4HcErDxmm6KZJipStPDeQbTHbJLiM3Afb3Em9Lb7hYxUmQCr7aUNtaLwl8yjzZs2FDxKBm7WGFkbGMZ_sMkO79YlUKbiqeUHLcM6UHJBcNLajokMdXV2SXrrICXdqKqXrX1PSph-nHOLjkxn8cdhnA]]
  - name: a token has the signature of another
    to: office
    send: GET /admin
    headers: [[authorization, Bearer eyJhbGciOiJSUzI1NiIsImtpZCI6Im9uZSJ9.eyJpc3MiOiJsb2dpbiIsImF1ZCI6WyJzaG9wIl0sImV4cCI6NDEwMjQ0NDgwMCwidXNlciI6eyJyb2xlIjoiYWRtaW4ifX0.tClK4y6qE0aqLbCwKutQlZTVhYR-NUgMGXeWZqZHwTzOMCFpVk7IeC1_mZN7MmKOuiQKtede9DCClfYmFCd2-UvtuTnSS8rOaTeRO4sVzPtDYMS9h3_SwIIY2wrb7U4Yk8oqVp74Vl7nbyG5EG2k6ML0-A-J_Y5gWtAzTs4CXJr601Jie3YYY7TwpdvjjAmyMVg-E9YWNqU2Kt-A6gWj43C02tBib0EDYrJZnv8D19ZZEAJy_zG1LGacrcWqVLQ38WPoedL8BgoCVOr227MbhD-FD2Ee2piEd7GIaTE0CtQUh2NdlTTX3Dsrro4rR5iioPyZQTGivRWUOT2fkKVJhg]]
  - name: a bad token passes where none is needed
    to: office
    send: GET /open
    headers: [[authorization, Bearer nonsense], [x-case-claims, forged]]
  - {name: without a token the default decides and not the next permission, to: office, send: GET /user}
