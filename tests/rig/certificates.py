"""Certificates for tests of TLS."""


def tls_variables(folder, authority):
    """Mutual TLS among the processes that have them, on loopback."""
    certificate = authority.issue_cert("127.0.0.1", "localhost")
    pems = {
        "CERTIFICATE": certificate.cert_chain_pems[0],
        "KEY": certificate.private_key_pem,
        "CA": authority.cert_pem,
        "CLIENT_CA": authority.cert_pem,
    }
    for name, pem in pems.items():
        pem.write_to_path(folder / f"{name}.pem")
    return {f"RANKWATCH_TLS_{name}": str(folder / f"{name}.pem") for name in pems}
