package storage

import (
	"fmt"
	"os"
	"regexp"
	"strings"

	pb "github.com/muster/muster/proto/muster/v1"
)

// trustedVariable lists, with commas between, the URLs to which a job may have this
// process's credentials sent. It stands in the environment, as they do.
const trustedVariable = "MUSTER_TRUSTED_STORAGE_URLS"

var (
	azureAccount = regexp.MustCompile(
		`^https://[a-z0-9.-]+\.blob\.core\.(windows\.net|usgovcloudapi\.net|chinacloudapi\.cn)(:443)?(/|$)`)
	// plainRegion cannot lead to another host, as a part of Amazon's host names.
	plainRegion = regexp.MustCompile(`^[A-Za-z0-9-]*$`)
)

// AtAzure reports whether the block's account_url is on one of Azure's own hosts.
func (c Config) AtAzure() bool {
	return azureAccount.MatchString(strings.ToLower(c.Block.GetAccountUrl()))
}

// checkTrust keeps the environment's credentials from a server that only a job's
// submitter has chosen. It would see AWS's session token, and could replay Azure's
// signatures. A GCS block names no server, and HDFS is sent no secret.
func (c Config) checkTrust() error {
	var field, at, own string
	switch b := c.Block; {
	case c.Trusted:
	case b.GetType() == "s3" && c.Secrets[pb.SecretAccessKey] == "":
		if b.GetEndpointUrl() == "" && !plainRegion.MatchString(b.GetRegion()) {
			return fmt.Errorf("the region %q may have only letters, digits and '-'", b.GetRegion())
		}
		field, at, own = "endpoint_url", b.GetEndpointUrl(), "access_key and secret_key"
	case b.GetType() == "azure" && c.Secrets[pb.SecretCredential] == "" && !c.AtAzure():
		field, at, own = "account_url", b.GetAccountUrl(), "credential"
	}
	if at == "" {
		return nil
	}
	for trusted := range strings.SplitSeq(os.Getenv(trustedVariable), ",") {
		if strings.TrimRight(strings.TrimSpace(trusted), "/") == strings.TrimRight(at, "/") {
			return nil
		}
	}
	return fmt.Errorf("this host's credentials are not sent to a job's %s %s unless %s lists it here; else the "+
		"block needs its own %s", field, at, trustedVariable, own)
}
