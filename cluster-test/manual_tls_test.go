package clustertest

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/muster/muster/internal/testkit/needs"
)

func TestManualTLS(t *testing.T) {
	t.Parallel()
	needs.Program(t, "openssl")
	needs.Program(t, "curl")
	o := newOperator(t)
	o.follow("Running a cluster")
	o.members["a"].waitLine("INSECURE: no TLS and no access control")
	o.members["a"].waitLine("INSECURE: anyone who can reach the peer port")
	o.on(adminHost, "muster set before tls")

	o.step("Turning on TLS")
	o.stop("a", "b", "c")
	o.follow("Turning on TLS")
	assert.Equal(t, "tls\n", o.on(adminHost, "muster get before"))
	assert.Contains(t, o.try(adminHost, "MUSTER_CERT= MUSTER_KEY= muster get before").stderr, "requires a client certificate")

	const expiry = `muster_certificate_expiry_timestamp_seconds{kind="server",port="peer"}`
	assert.Contains(t, o.follow("Renewing a certificate"), expiry)
	o.members["a"].waitLine("reloaded.*member.pem")

	o.on(adminHost, "cp admin.pem old.pem; cp admin-key.pem old-key.pem")
	o.follow("Changing the CA")
	assert.Contains(t, o.try(adminHost, "muster get before --cert old.pem --key old-key.pem").stderr, "does not trust the CA")
	assert.NotContains(t, o.members["b"].Stderr(), "INSECURE")
	o.stop("a")
	o.restart("a")
	assert.Equal(t, "tls\n", o.on(adminHost, "muster get before --endpoints 10.0.0.1:2379 --timeout 0"))
}
