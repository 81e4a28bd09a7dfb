package clustertest

import (
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.yaml.in/yaml/v3"

	"github.com/muster/muster/internal/testkit/needs"
)

// examplePaths makes a host's /var/lib/muster and /etc/muster, the second with a
// peer secret in it, and returns what turns those paths into the host's.
func examplePaths(t *testing.T, secretFile string) *strings.Replacer {
	state, settings := t.TempDir(), t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(settings, secretFile), []byte(strings.Repeat("5e", 32)), 0o440))
	return strings.NewReplacer("/var/lib/muster", state, "/etc/muster", settings, "/usr/local/bin/muster", binary(t))
}

func TestSystemdAcceptsTheUnit(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	analyze, unit := needs.Program(t, "systemd-analyze"), filepath.Join(t.TempDir(), "muster.service")
	text := strings.ReplaceAll(readRepoFile(t, "examples/systemd/muster.service"), "/usr/local/bin/muster", binary(t))
	require.NoError(t, os.WriteFile(unit, []byte(text), 0o600))
	verdict := run(t, exec.Command(analyze, "verify", "--man=no", unit))
	assert.Zero(t, verdict.status)
	assert.NotContains(t, verdict.stderr, "muster.service", "an unknown setting is only a warning")
}

func TestTheUnitsCommandFormsAClusterAndSaysItIsReady(t *testing.T) {
	t.Parallel()
	unit, settings := readRepoFile(t, "examples/systemd/muster.service"), readRepoFile(t, "examples/systemd/muster.env")
	hosts := startHosts(t, "a", "b", "c")
	var members []*process
	var managers []notifySocket
	for _, host := range hosts {
		paths := examplePaths(t, "peer-secret")
		// What the operator edits: the name, and the addresses to listen on.
		own := strings.NewReplacer("NAME=a", "NAME="+host.Name, "URLS=http://10.0.0.1", "URLS=http://"+host.IP,
			"10.0.0.", strings.TrimSuffix(hosts[0].IP, "1")).Replace(settings)
		systemd := listenAsSystemd(t)
		command := strings.Fields(paths.Replace(allMatches(`(?m)^ExecStart=(.*)`, unit)[0]))
		variables := append(allMatches(`(?m)^(\w+=.*)`, paths.Replace(own)), systemd.variable())
		members = append(members, start(t, withEnv(host.Command(command[0], command[1:]...), variables...)))
		managers = append(managers, systemd)
	}
	for _, systemd := range managers {
		systemd.awaitReady()
	}
	start(t, withEnv(hosts[0].Command(binary(t), "set", "k", "v", "--endpoints", hosts[2].IP+":2379"))).succeed()
	for _, member := range members {
		assert.NotContains(t, member.Output(), "ignoring")
		member.Signal(syscall.SIGTERM)
		member.succeed()
	}
}

type httpProbe struct {
	HTTPGet struct{ Path, Port string } `yaml:"httpGet"`
}

type podContainer struct {
	Args  []string
	Ports []struct {
		Name          string
		ContainerPort int `yaml:"containerPort"`
	}
	Startup   httpProbe `yaml:"startupProbe"`
	Liveness  httpProbe `yaml:"livenessProbe"`
	Readiness httpProbe `yaml:"readinessProbe"`
}

type kubernetesObject struct {
	Kind     string
	Metadata struct{ Name string }
	Spec     struct {
		Replicas     int
		ServiceName  string `yaml:"serviceName"`
		PublishEarly bool   `yaml:"publishNotReadyAddresses"`
		Template     struct {
			Spec struct{ Containers []podContainer }
		}
	}
}

func TestTheStatefulSetsPodsFormAClusterAndPassTheirProbes(t *testing.T) {
	t.Parallel()
	objects := map[string]kubernetesObject{}
	for file := yaml.NewDecoder(strings.NewReader(readRepoFile(t, "examples/kubernetes/muster.yaml"))); ; {
		var object kubernetesObject
		err := file.Decode(&object)
		if errors.Is(err, io.EOF) {
			break
		}
		require.NoError(t, err)
		objects[object.Kind+"/"+object.Metadata.Name] = object
	}
	set := objects["StatefulSet/muster"].Spec
	require.True(t, objects["Service/"+set.ServiceName].Spec.PublishEarly)
	container, curl := set.Template.Spec.Containers[0], needs.Program(t, "curl")

	var names []string
	for i := range set.Replicas {
		names = append(names, fmt.Sprint("muster-", i))
	}
	hosts := startHosts(t, append(names, "kubelet")...)
	pods, kubelet := hosts[:len(names)], hosts[len(names)]
	var dns strings.Builder
	for _, pod := range pods {
		fmt.Fprintf(&dns, "%s %s.%s %[2]s.%s.team.svc\n", pod.IP, pod.Name, set.ServiceName)
	}
	for _, host := range hosts {
		require.NoError(t, host.SetEtcHosts(dns.String()))
	}
	passes := func(pod int, probe httpProbe) bool {
		for _, port := range container.Ports {
			if port.Name == probe.HTTPGet.Port {
				url := fmt.Sprintf("http://%s:%d%s", pods[pod].IP, port.ContainerPort, probe.HTTPGet.Path)
				return run(t, kubelet.Command(curl, "--silent", "--fail", "--noproxy", "*", url)).status == 0
			}
		}
		return false
	}

	for i, pod := range pods {
		args := strings.NewReplacer("$(POD)", pod.Name, "$(NAMESPACE)", "team").Replace(strings.Join(container.Args, " "))
		start(t, withEnv(pod.Command(binary(t), strings.Fields(examplePaths(t, "secret").Replace(args))...)))
		eventually(t, pod.Name+" has started", func() bool { return passes(i, container.Startup) })
		require.True(t, passes(i, container.Liveness))
		require.False(t, i == 0 && passes(i, container.Readiness), "one member of three has no quorum")
	}
	for i, pod := range pods {
		eventually(t, pod.Name+" is ready", func() bool { return passes(i, container.Readiness) })
	}
	start(t, withEnv(kubelet.Command(binary(t), "set", "k", "v", "--endpoints", "muster-1.muster-peers.team.svc:2379"))).succeed()
	// The Python package speaks HTTP, and so sends the name that it was given.
	for host, served := range map[string]bool{
		"muster": true, "muster.team.svc": true, "muster.team.svc.cluster.local": true, "page.test": false,
		"muster-0.muster-peers": true, "muster-0.muster-peers.team.svc": true, "muster-0.muster-peers.team.svc.cluster.local": true,
	} {
		url := "http://" + pods[0].IP + ":2379/version"
		asked := run(t, kubelet.Command(curl, "--silent", "--fail", "--noproxy", "*", "--header", "Host: "+host+":2379", url))
		assert.Equal(t, served, asked.status == 0, host)
	}
}
