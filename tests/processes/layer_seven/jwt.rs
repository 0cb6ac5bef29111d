//! JWT rules with keys from a server. The cases with local keys are among those that Envoy has answered.

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use jsonwebtoken::{Algorithm, EncodingKey, Header};

use super::*;

struct Issuer {
    key: EncodingKey,
    public: Value,
}

impl Issuer {
    fn new() -> Self {
        let pair = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
        // The key is one byte for its form, and then the two coordinates of a point.
        let (x, y) = pair.public_key_raw()[1..].split_at(32);
        let [x, y] = [x, y].map(|coordinate| BASE64_URL_SAFE_NO_PAD.encode(coordinate));
        let public = json!({"kty": "EC", "crv": "P-256", "x": x, "y": y});
        Self { public, key: EncodingKey::from_ec_der(&pair.serialize_der()) }
    }

    fn token(&self) -> String {
        jsonwebtoken::encode(&Header::new(Algorithm::ES256), &json!({"iss": "login"}), &self.key).unwrap()
    }
}

/// The default policy is allow, so it is the forwarded payload that tells.
fn is_valid(client: &mut HttpClient, token: &str) -> bool {
    client.get_with("/", &[("authorization", &format!("Bearer {token}"))]).seen["headers"]["x-claims"].is_string()
}

#[test]
#[ignore = "needs the lab: make test"]
fn keys_are_fetched_rotated_and_kept_through_an_outage_and_without_them_nobody_gets_in() {
    let published = Arc::new(Mutex::new(None::<Value>));
    let shared = published.clone();
    let server = Stub::start(move |_| match &*shared.lock().unwrap() {
        Some(key) => Response::new(json!({"keys": [{"kty": "future"}, key]}).to_string().into()),
        None => Response::builder().status(500).body(Vec::new()).unwrap(),
    });
    let mesh = Mesh::start();
    let key_set = json!({"Remote": {"URI": format!("{}/keys", server.url), "CacheDuration": "1s"}});
    mesh.configure_newer(
        "jwt-provider",
        "login",
        json!({"Name": "login", "Issuer": "login", "JSONWebKeySet": key_set, "Forwarding": {"HeaderName": "x-claims"}}),
    );
    mesh.intend(json!({"Permissions": [
        {"Action": "allow", "HTTP": {"PathPrefix": "/"}, "JWT": {"Providers": [{"Name": "login"}]}},
    ]}));
    let (_app, api) = mesh.instance("api");
    let web = mesh.caller();
    let mut client = web.http_1();
    let (first, second) = (Issuer::new(), Issuer::new());

    api.sidecar.process.await_log("cannot read a JWT provider's keys");
    assert_has(&client.get("/").body, &["whose keys this sidecar has not got"]);

    *published.lock().unwrap() = Some(first.public.clone());
    soon("the first key is known", || is_valid(&mut client, &first.token()));
    let claims = BASE64_URL_SAFE_NO_PAD.encode(r#"{"iss":"login"}"#);
    let unsigned = format!("{}.{claims}.", BASE64_URL_SAFE_NO_PAD.encode(r#"{"alg":"none"}"#));
    let public_as_secret = EncodingKey::from_secret(first.public.to_string().as_bytes()).unwrap();
    let by_public_key = jsonwebtoken::encode(&Header::default(), &json!({"iss": "login"}), &public_as_secret).unwrap();
    for token in [second.token(), unsigned, by_public_key, "a.b.c".into()] {
        assert!(!is_valid(&mut client, &token), "{token}");
    }

    *published.lock().unwrap() = Some(second.public.clone());
    soon("the second key is known", || is_valid(&mut client, &second.token()));
    assert!(!is_valid(&mut client, &first.token()));

    *published.lock().unwrap() = None;
    soon("a fetch has failed", || api.sidecar.process.log().matches("cannot read a JWT provider's keys").count() == 2);
    assert!(is_valid(&mut client, &second.token()));
}

#[test]
#[ignore = "needs the lab: make test"]
fn keys_are_read_from_a_file_and_over_https_but_only_from_a_server_that_the_ca_vouches_for() {
    let issuer = Issuer::new();
    let folder = tempfile::TempDir::new().unwrap();
    let [ours, anothers] = [(); 2].map(|()| rcgen::generate_simple_self_signed(["localhost".into()]).unwrap());
    let key_file = folder.path().join("keys.json");
    std::fs::write(&key_file, json!({"keys": [issuer.public]}).to_string()).unwrap();
    std::fs::write(folder.path().join("server.pem"), ours.cert.pem() + &ours.signing_key.serialize_pem()).unwrap();
    let port = free_port();
    let mut server = std::process::Command::new("openssl");
    server.args(["s_server", "-quiet", "-WWW", "-cert", "server.pem", "-accept", &format!("127.0.0.1:{port}")]);
    let _server = Process::start(server.current_dir(&folder));
    soon("the server of the keys listens", || connect(port).is_ok());
    let remote_under = |ca: String| {
        let cluster = json!({"TLSCertificates": {"TrustedCA": {"InlineString": ca}}});
        json!({"Remote": {"URI": format!("https://localhost:{port}/keys.json"), "JWKSCluster": cluster}})
    };

    for (key_set, is_read) in [
        (json!({"Local": {"Filename": key_file}}), true),
        (remote_under(ours.cert.pem()), true),
        (remote_under(anothers.cert.pem()), false),
    ] {
        let mesh = Mesh::start();
        let provider = json!({"Name": "login", "Issuer": "login", "JSONWebKeySet": key_set, "Forwarding": {"HeaderName": "x-claims"}});
        mesh.configure_newer("jwt-provider", "login", provider);
        mesh.intend(json!({"Permissions": [
            {"Action": "allow", "HTTP": {"PathPrefix": "/"}, "JWT": {"Providers": [{"Name": "login"}]}},
        ]}));
        let (_app, api) = mesh.instance("api");
        let web = mesh.caller();
        assert_eq!(is_valid(&mut web.http_1(), &issuer.token()), is_read, "{key_set}");
        assert_eq!(api.sidecar.process.log().contains("invalid peer certificate"), !is_read);
    }
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_new_jwt_rule_leaves_a_request_alone_that_has_a_valid_token() {
    let issuer = Issuer::new();
    let keys = Stub::answering(json!({"keys": [issuer.public]}).to_string());
    let mesh = Mesh::start();
    let key_set = json!({"Remote": {"URI": keys.url}});
    let provider =
        json!({"Name": "login", "Issuer": "login", "JSONWebKeySet": key_set, "Forwarding": {"HeaderName": "x-claims"}});
    mesh.configure_newer("jwt-provider", "login", provider);
    let (app, _api) = mesh.instance("api");
    let web = mesh.caller();
    let token = issuer.token();
    let mut held =
        web.send(&format!("GET / HTTP/1.1\r\nhost: api\r\nx-hold: 1\r\nauthorization: Bearer {token}\r\n\r\n"));
    soon("the request is at the app", || app.held() == 1);

    mesh.intend(json!({"Permissions": [
        {"Action": "allow", "HTTP": {"PathPrefix": "/"}, "JWT": {"Providers": [{"Name": "login"}]}},
    ]}));
    let mut client = web.http_1();
    soon("the rule applies", || {
        let answer = client.get_with("/", &[("authorization", &format!("Bearer {token}"))]);
        assert_eq!(answer.status, 200, "{}", answer.body);
        answer.seen["headers"]["x-claims"].is_string()
    });
    app.release();
    assert_has(&read_head(&mut held), &["200 OK"]);
}
