package clikit

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/spf13/pflag"

	"github.com/muster/muster/client"
)

const (
	skipVerifyVariable     = "MUSTER_INSECURE_SKIP_TLS_VERIFY"
	FixedEndpointsVariable = "MUSTER_FIXED_ENDPOINTS"
)

// credentialFlags hold the CAs that a command trusts and its own credentials. The names are etcdctl's.
type credentialFlags struct {
	tls            client.TLS
	FixedEndpoints bool
	loginFlags
}

func (f *credentialFlags) add(flags *pflag.FlagSet) {
	f.addLogin(flags)
	flags.BoolVar(&f.FixedEndpoints, "fixed-endpoints", false,
		"use only the endpoints given, and learn no others from the cluster (default $"+FixedEndpointsVariable+")")
	flags.StringVar(&f.tls.CAFile, "cacert", "",
		"use TLS, and trust the CAs in this `file` (default $MUSTER_CACERT, else the system's for https://)")
	flags.StringVar(&f.tls.CertFile, "cert", "", "the `file` with this client's certificate (default $MUSTER_CERT)")
	flags.StringVar(&f.tls.KeyFile, "key", "", "the `file` with that certificate's key (default $MUSTER_KEY)")
	flags.BoolVar(&f.tls.InsecureSkipVerify, "insecure-skip-tls-verify", false,
		"use TLS, but do not verify the server's certificate (default $"+skipVerifyVariable+")")
}

// variable returns a variable without the CR that a file may have left on it.
func variable(name string) string { return strings.TrimSpace(os.Getenv(name)) }

func (f *credentialFlags) TLSOptions() client.TLS {
	skip, _ := strconv.ParseBool(variable(skipVerifyVariable))
	return client.TLS{
		CAFile:             cmp.Or(f.tls.CAFile, variable("MUSTER_CACERT")),
		CertFile:           cmp.Or(f.tls.CertFile, variable("MUSTER_CERT")),
		KeyFile:            cmp.Or(f.tls.KeyFile, variable("MUSTER_KEY")),
		InsecureSkipVerify: f.tls.InsecureSkipVerify || skip,
	}
}

func (f *credentialFlags) usesFixedEndpoints() bool {
	fixed, _ := strconv.ParseBool(variable(FixedEndpointsVariable))
	return f.FixedEndpoints || fixed
}

// ClientConfig is how every command configures a client.
func (f *credentialFlags) ClientConfig(endpoints []string) (client.Config, error) {
	config := client.Config{Endpoints: endpoints, FixedEndpoints: f.usesFixedEndpoints(), TLS: f.TLSOptions()}
	for _, name := range []string{skipVerifyVariable, FixedEndpointsVariable} {
		if _, err := strconv.ParseBool(cmp.Or(variable(name), "false")); err != nil {
			return config, fmt.Errorf("%s is %q; set it to true or false", name, variable(name))
		}
	}
	if (config.TLS.CertFile == "") != (config.TLS.KeyFile == "") {
		return config, errors.New("--cert and --key, or MUSTER_CERT and MUSTER_KEY, must be given together")
	}
	err := f.logIn(&config)
	return config, err
}

// NewClient returns a client of the endpoints, with no prefix. The caller closes it.
func (f *credentialFlags) NewClient(endpoints []string) (*client.Client, error) {
	config, err := f.ClientConfig(endpoints)
	if err != nil {
		return nil, err
	}
	return client.New(config)
}

// ChildEnv returns the variables with which a child reaches the cluster as this command does.
func (f *credentialFlags) ChildEnv(endpoints []string) []string {
	return append(f.CredentialEnv(), "MUSTER_ENDPOINTS="+strings.Join(endpoints, ","))
}

func (f *credentialFlags) CredentialEnv() []string {
	env := f.loginEnv()
	options := f.TLSOptions()
	for _, file := range [][2]string{
		{"MUSTER_CACERT", options.CAFile}, {"MUSTER_CERT", options.CertFile}, {"MUSTER_KEY", options.KeyFile},
	} {
		// The child may change its directory.
		if path, err := filepath.Abs(file[1]); file[1] != "" && err == nil {
			env = append(env, file[0]+"="+path)
		}
	}
	if f.usesFixedEndpoints() {
		env = append(env, FixedEndpointsVariable+"=true")
	}
	if options.InsecureSkipVerify {
		env = append(env, skipVerifyVariable+"=true")
	}
	return env
}
