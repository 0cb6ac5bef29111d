//! The fields of each kind's spec. The definitions, the reading of a resource and its comparison with Consul's entry all
//! come from these tables.

use super::{
    kind::Kind,
    shape::{
        Fields,
        Shape::{
            self, Bytes, Duration, DurationOrNanoseconds, Enterprise, Flag, FreeForm, Integer, Limit, List, Map,
            Method, NotInEntry, Object, OneOf, Protocol, Text, Weight, WithDefault,
        },
    },
};

pub fn of(kind: Kind) -> Fields {
    match kind {
        Kind::Mesh => MESH,
        Kind::ProxyDefaults => PROXY_DEFAULTS,
        Kind::JwtProvider => JWT_PROVIDER,
        Kind::ServiceDefaults => SERVICE_DEFAULTS,
        Kind::ServiceResolver => SERVICE_RESOLVER,
        Kind::ServiceSplitter => SERVICE_SPLITTER,
        Kind::ServiceRouter => SERVICE_ROUTER,
        Kind::ServiceIntentions => SERVICE_INTENTIONS,
        Kind::IngressGateway => INGRESS_GATEWAY,
        Kind::TerminatingGateway => TERMINATING_GATEWAY,
        Kind::ExportedServices => EXPORTED_SERVICES,
    }
}

const TEXTS: Shape = List(&Text);
const ACTION: Shape = OneOf(&["allow", "deny"]);
const MUTUAL_TLS_MODE: Shape = OneOf(&["strict", "permissive"]);
const MESH_GATEWAY: Fields = &[("mode", OneOf(&["none", "local", "remote"]))];
const HEADER_CHANGES: Fields = &[("add", Map(&Text)), ("set", Map(&Text)), ("remove", TEXTS)];

const MESH: Fields = &[
    ("allowEnablingPermissiveMutualTLS", Flag),
    ("validateClusters", Flag),
    ("transparentProxy", Object(&[("meshDestinationsOnly", Flag)])),
    ("tls", Object(&[("incoming", Object(MESH_TLS)), ("outgoing", Object(MESH_TLS))])),
    ("http", Object(MESH_HTTP)),
    ("peering", Object(&[("peerThroughMeshGateways", Flag)])),
];

const MESH_TLS: Fields = &[("tlsMinVersion", Text), ("tlsMaxVersion", Text), ("cipherSuites", TEXTS)];

const MESH_HTTP: Fields = &[
    ("sanitizeXForwardedClientCert", Flag),
    ("incoming", Object(&[("requestNormalization", Object(REQUEST_NORMALIZATION))])),
];

const REQUEST_NORMALIZATION: Fields = &[
    ("insecureDisablePathNormalization", Flag),
    ("mergeSlashes", Flag),
    ("pathWithEscapedSlashesAction", Text),
    ("headersWithUnderscoresAction", Text),
];

const PROXY_DEFAULTS: Fields = &[
    ("config", FreeForm),
    ("mode", Text),
    ("transparentProxy", Object(TRANSPARENT_PROXY)),
    ("mutualTLSMode", MUTUAL_TLS_MODE),
    ("meshGateway", Object(MESH_GATEWAY)),
    ("expose", Object(EXPOSE)),
    ("envoyExtensions", List(&Object(ENVOY_EXTENSION))),
    ("accessLogs", Object(ACCESS_LOGS)),
    ("failoverPolicy", Object(FAILOVER_POLICY)),
    ("prioritizeByLocality", Object(&[("mode", Text)])),
];

const TRANSPARENT_PROXY: Fields = &[("outboundListenerPort", Integer), ("dialedDirectly", Flag)];

const EXPOSE: Fields = &[("checks", Flag), ("paths", List(&Object(EXPOSED_PATH)))];

const EXPOSED_PATH: Fields =
    &[("path", Text), ("protocol", Text), ("localPathPort", Integer), ("listenerPort", Integer)];

const ENVOY_EXTENSION: Fields = &[("name", Text), ("required", Flag), ("arguments", FreeForm)];

const ACCESS_LOGS: Fields = &[
    ("enabled", Flag),
    ("disableListenerLogs", Flag),
    ("type", Text),
    ("path", Text),
    ("jsonFormat", Text),
    ("textFormat", Text),
];

const FAILOVER_POLICY: Fields = &[("mode", Text), ("regions", TEXTS)];

const SERVICE_DEFAULTS: Fields = &[
    ("protocol", Protocol),
    ("mode", Text),
    ("transparentProxy", Object(TRANSPARENT_PROXY)),
    ("mutualTLSMode", MUTUAL_TLS_MODE),
    ("meshGateway", Object(MESH_GATEWAY)),
    ("expose", Object(EXPOSE)),
    ("envoyExtensions", List(&Object(ENVOY_EXTENSION))),
    ("externalSNI", Text),
    ("balanceInboundConnections", Text),
    ("maxInboundConnections", Integer),
    ("localConnectTimeoutMs", Integer),
    ("localRequestTimeoutMs", Integer),
    ("upstreamConfig", Object(&[("defaults", Object(UPSTREAM)), ("overrides", List(&Object(UPSTREAM)))])),
    ("destination", Object(&[("addresses", TEXTS), ("port", Integer)])),
    ("rateLimits", Object(&[("instanceLevel", Object(RATE_LIMIT))])),
];

const UPSTREAM: Fields = &[
    ("name", Text),
    ("peer", Text),
    ("namespace", Enterprise),
    ("partition", Enterprise),
    ("protocol", Protocol),
    ("connectTimeoutMs", Integer),
    ("limits", Object(UPSTREAM_LIMITS)),
    ("passiveHealthCheck", Object(PASSIVE_HEALTH_CHECK)),
    ("meshGateway", Object(MESH_GATEWAY)),
    ("balanceOutboundConnections", Text),
    ("envoyListenerJSON", Text),
    ("envoyClusterJSON", Text),
];

const UPSTREAM_LIMITS: Fields =
    &[("maxConnections", Limit), ("maxPendingRequests", Limit), ("maxConcurrentRequests", Limit)];

/// consul-k8s always sends a `baseEjectionTime`, of 30 seconds unless the resource has one.
const PASSIVE_HEALTH_CHECK: Fields = &[
    ("interval", Duration),
    ("maxFailures", Integer),
    ("enforcingConsecutive5xx", Limit),
    ("maxEjectionPercent", Limit),
    ("baseEjectionTime", WithDefault(&Duration, "30000000000")),
];

const RATE_LIMIT: Fields =
    &[("requestsPerSecond", Integer), ("requestsMaxBurst", Integer), ("routes", List(&Object(ROUTE_RATE_LIMIT)))];

const ROUTE_RATE_LIMIT: Fields = &[
    ("pathExact", Text),
    ("pathPrefix", Text),
    ("pathRegex", Text),
    ("requestsPerSecond", Integer),
    ("requestsMaxBurst", Integer),
];

const SERVICE_RESOLVER: Fields = &[
    ("defaultSubset", Text),
    ("subsets", Map(&Object(&[("filter", Text), ("onlyPassing", Flag)]))),
    ("redirect", Object(REDIRECT)),
    ("failover", Map(&Object(FAILOVER))),
    ("connectTimeout", Duration),
    ("requestTimeout", Duration),
    ("loadBalancer", Object(LOAD_BALANCER)),
    ("prioritizeByLocality", Object(&[("mode", Text)])),
];

const REDIRECT: Fields = &[
    ("service", Text),
    ("serviceSubset", Text),
    ("datacenter", Text),
    ("peer", Text),
    ("samenessGroup", Text),
    ("namespace", Enterprise),
    ("partition", Enterprise),
];

const FAILOVER: Fields = &[
    ("service", Text),
    ("serviceSubset", Text),
    ("samenessGroup", Text),
    ("namespace", Enterprise),
    ("datacenters", TEXTS),
    ("targets", List(&Object(FAILOVER_TARGET))),
    ("policy", Object(FAILOVER_POLICY)),
];

const FAILOVER_TARGET: Fields = &[
    ("service", Text),
    ("serviceSubset", Text),
    ("datacenter", Text),
    ("peer", Text),
    ("namespace", Enterprise),
    ("partition", Enterprise),
];

const LOAD_BALANCER: Fields = &[
    ("policy", Text),
    ("ringHashConfig", Object(&[("minimumRingSize", Integer), ("maximumRingSize", Integer)])),
    ("leastRequestConfig", Object(&[("choiceCount", Integer)])),
    ("hashPolicies", List(&Object(HASH_POLICY))),
];

const HASH_POLICY: Fields = &[
    ("field", Text),
    ("fieldValue", Text),
    ("sourceIP", Flag),
    ("terminal", Flag),
    ("cookieConfig", Object(&[("session", Flag), ("ttl", Duration), ("path", Text)])),
];

const SERVICE_SPLITTER: Fields = &[("splits", List(&Object(SPLIT)))];

const SPLIT: Fields = &[
    ("weight", Weight),
    ("service", Text),
    ("serviceSubset", Text),
    ("namespace", Enterprise),
    ("partition", Enterprise),
    ("requestHeaders", Object(HEADER_CHANGES)),
    ("responseHeaders", Object(HEADER_CHANGES)),
];

const SERVICE_ROUTER: Fields = &[("routes", List(&Object(ROUTE)))];

const ROUTE: Fields =
    &[("match", Object(&[("http", Object(ROUTE_MATCH))])), ("destination", Object(ROUTE_DESTINATION))];

const ROUTE_MATCH: Fields = &[
    ("pathExact", Text),
    ("pathPrefix", Text),
    ("pathRegex", Text),
    ("caseInsensitive", Flag),
    ("methods", List(&Method)),
    ("header", List(&Object(ROUTE_HEADER))),
    ("queryParam", List(&Object(ROUTE_QUERY_PARAMETER))),
];

const ROUTE_HEADER: Fields = &[
    ("name", Text),
    ("exact", Text),
    ("prefix", Text),
    ("suffix", Text),
    ("regex", Text),
    ("present", Flag),
    ("invert", Flag),
];

const ROUTE_QUERY_PARAMETER: Fields = &[("name", Text), ("exact", Text), ("regex", Text), ("present", Flag)];

const ROUTE_DESTINATION: Fields = &[
    ("service", Text),
    ("serviceSubset", Text),
    ("namespace", Enterprise),
    ("partition", Enterprise),
    ("prefixRewrite", Text),
    ("requestTimeout", Duration),
    ("idleTimeout", Duration),
    ("numRetries", Integer),
    ("retryOnConnectFailure", Flag),
    ("retryOn", TEXTS),
    ("retryOnStatusCodes", List(&Integer)),
    ("requestHeaders", Object(HEADER_CHANGES)),
    ("responseHeaders", Object(HEADER_CHANGES)),
];

const SERVICE_INTENTIONS: Fields = &[
    ("destination", NotInEntry(&Object(&[("name", Text), ("namespace", Enterprise)]))),
    ("sources", List(&Object(SOURCE))),
    ("jwt", Object(JWT_RULE)),
];

const SOURCE: Fields = &[
    ("name", Text),
    ("peer", Text),
    ("samenessGroup", Text),
    ("namespace", Enterprise),
    ("partition", Enterprise),
    ("action", ACTION),
    ("permissions", List(&Object(PERMISSION))),
    ("description", Text),
];

const PERMISSION: Fields = &[("action", ACTION), ("http", Object(PERMISSION_MATCH)), ("jwt", Object(JWT_RULE))];

const PERMISSION_MATCH: Fields = &[
    ("pathExact", Text),
    ("pathPrefix", Text),
    ("pathRegex", Text),
    ("methods", TEXTS),
    ("header", List(&Object(PERMISSION_HEADER))),
];

const PERMISSION_HEADER: Fields = &[
    ("name", Text),
    ("exact", Text),
    ("prefix", Text),
    ("suffix", Text),
    ("contains", Text),
    ("regex", Text),
    ("present", Flag),
    ("invert", Flag),
    ("ignoreCase", Flag),
];

const JWT_RULE: Fields = &[("providers", List(&Object(&[("name", Text), ("verifyClaims", List(&Object(JWT_CLAIM)))])))];

const JWT_CLAIM: Fields = &[("path", TEXTS), ("value", Text)];

const JWT_PROVIDER: Fields = &[
    ("issuer", Text),
    ("audiences", TEXTS),
    ("jsonWebKeySet", Object(&[("local", Object(LOCAL_KEYS)), ("remote", Object(REMOTE_KEYS))])),
    ("locations", List(&Object(JWT_LOCATION))),
    ("forwarding", Object(&[("headerName", Text), ("padForwardPayloadHeader", Flag)])),
    ("clockSkewSeconds", WithDefault(&Integer, "30")),
    ("cacheConfig", Object(&[("size", Integer)])),
];

const LOCAL_KEYS: Fields = &[("jwks", Text), ("filename", Text)];

const REMOTE_KEYS: Fields = &[
    ("uri", Text),
    ("requestTimeoutMs", Integer),
    ("cacheDuration", DurationOrNanoseconds),
    ("fetchAsynchronously", Flag),
    ("useSNI", Flag),
    ("retryPolicy", Object(KEYS_RETRY_POLICY)),
    ("jwksCluster", Object(KEYS_CLUSTER)),
];

const KEYS_RETRY_POLICY: Fields = &[
    ("numRetries", Integer),
    ("retryPolicyBackOff", Object(&[("baseInterval", DurationOrNanoseconds), ("maxInterval", DurationOrNanoseconds)])),
];

const KEYS_CLUSTER: Fields = &[
    ("discoveryType", Text),
    ("connectTimeout", DurationOrNanoseconds),
    ("tlsCertificates", Object(KEYS_CERTIFICATES)),
];

const KEYS_CERTIFICATES: Fields = &[
    ("caCertificateProviderInstance", Object(&[("instanceName", Text), ("certificateName", Text)])),
    ("trustedCA", Object(TRUSTED_CA)),
];

const TRUSTED_CA: Fields =
    &[("filename", Text), ("environmentVariable", Text), ("inlineString", Text), ("inlineBytes", Bytes)];

const JWT_LOCATION: Fields = &[
    ("header", Object(&[("name", Text), ("valuePrefix", Text), ("forward", Flag)])),
    ("queryParam", Object(&[("name", Text)])),
    ("cookie", Object(&[("name", Text)])),
];

const INGRESS_GATEWAY: Fields =
    &[("tls", Object(INGRESS_TLS)), ("defaults", Object(INGRESS_DEFAULTS)), ("listeners", List(&Object(LISTENER)))];

const INGRESS_TLS: Fields = &[
    ("enabled", Flag),
    ("sds", Object(SDS)),
    ("tlsMinVersion", Text),
    ("tlsMaxVersion", Text),
    ("cipherSuites", TEXTS),
];

const SDS: Fields = &[("clusterName", Text), ("certResource", Text)];

const INGRESS_DEFAULTS: Fields = &[
    ("maxConnections", Integer),
    ("maxPendingRequests", Integer),
    ("maxConcurrentRequests", Integer),
    ("passiveHealthCheck", Object(PASSIVE_HEALTH_CHECK)),
];

const LISTENER: Fields = &[
    ("port", Integer),
    ("protocol", WithDefault(&Protocol, r#""tcp""#)),
    ("tls", Object(INGRESS_TLS)),
    ("services", List(&Object(INGRESS_SERVICE))),
];

const INGRESS_SERVICE: Fields = &[
    ("name", Text),
    ("namespace", Enterprise),
    ("partition", Enterprise),
    ("hosts", TEXTS),
    ("tls", Object(&[("sds", Object(SDS))])),
    ("requestHeaders", Object(HEADER_CHANGES)),
    ("responseHeaders", Object(HEADER_CHANGES)),
    ("maxConnections", Integer),
    ("maxPendingRequests", Integer),
    ("maxConcurrentRequests", Integer),
    ("passiveHealthCheck", Object(PASSIVE_HEALTH_CHECK)),
];

const TERMINATING_GATEWAY: Fields =
    &[("services", List(&Object(LINKED_SERVICE))), ("deployment", NotInEntry(&Object(GATEWAY_DEPLOYMENT)))];

const GATEWAY_DEPLOYMENT: Fields = &[
    ("gatewayName", Text),
    ("enabledDeployment", Flag),
    ("replicas", Integer),
    ("consulNamespace", Text),
    ("logLevel", Text),
    ("logJSON", Flag),
    ("priorityClassName", Text),
    ("annotations", FreeForm),
    ("serviceAccount", FreeForm),
    ("resources", FreeForm),
    ("affinity", FreeForm),
    ("nodeSelector", FreeForm),
    ("tolerations", List(&FreeForm)),
    ("topologySpreadConstraints", List(&FreeForm)),
    ("extraVolumes", List(&FreeForm)),
];

const LINKED_SERVICE: Fields = &[
    ("name", Text),
    ("namespace", Enterprise),
    ("caFile", Text),
    ("certFile", Text),
    ("keyFile", Text),
    ("sni", Text),
    ("disableAutoHostRewrite", Flag),
    ("secretRef", NotInEntry(&Object(&[("name", Text)]))),
];

const EXPORTED_SERVICES: Fields = &[("services", List(&Object(EXPORTED_SERVICE)))];

const EXPORTED_SERVICE: Fields = &[
    ("name", Text),
    ("namespace", Enterprise),
    ("consumers", List(&Object(&[("peer", Text), ("samenessGroup", Text), ("partition", Enterprise)]))),
];
