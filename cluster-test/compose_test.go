package clustertest

import (
	"encoding/json"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/testkit/needs"
	"github.com/muster/muster/internal/tools/testbed"
)

// composeService is a service as "docker compose config" prints it.
type composeService struct {
	Hostname    string
	Command     []string
	Environment map[string]string
	Healthcheck struct{ Test []string }
	Ports       []struct {
		HostIP    string `json:"host_ip"`
		Published string
		Target    json.Number
	}
	Volumes []struct{ Type, Source, Target string }
}

// composeServices has Docker Compose check the file. That needs no Docker engine.
func composeServices(t *testing.T) map[string]composeService {
	t.Helper()
	args := []string{"--file", filepath.Join(moduleRoot, "docker-compose.yml"), "config", "--format", "json"}
	compose := exec.Command("docker", append([]string{"compose"}, args...)...)
	if exec.Command("docker", "compose", "version").Run() != nil {
		compose = exec.Command(needs.Program(t, "docker-compose"), args...)
	}
	var file struct{ Services map[string]composeService }
	require.NoError(t, json.Unmarshal([]byte(start(t, compose).succeed()), &file))
	require.Len(t, file.Services, 3)
	return file.Services
}

func TestComposeKeepsDataAndPublishesOnLoopback(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	dockerfile, err := os.ReadFile(filepath.Join(moduleRoot, "Dockerfile"))
	require.NoError(t, err)
	volumes, ports := map[string]bool{}, map[string]bool{}
	for name, service := range composeServices(t) {
		require.Equal(t, name, service.Hostname)
		require.Len(t, service.Ports, 1)
		require.Equal(t, "127.0.0.1", service.Ports[0].HostIP)
		require.Len(t, service.Volumes, 1)
		volume := service.Volumes[0]
		require.Equal(t, "volume", volume.Type)
		require.Equal(t, service.Environment["ETCD_DATA_DIR"], volume.Target)
		require.Contains(t, string(dockerfile), "\nVOLUME "+volume.Target+"\n", "only there may the image's user write")
		volumes[volume.Source], ports[service.Ports[0].Published] = true, true
	}
	require.Len(t, volumes, 3)
	require.Len(t, ports, 3)
}

// container stands in for a service's container: a host of that name, and a
// directory for its volume.
type container struct {
	composeService
	t      *testing.T
	host   *testbed.Host
	volume string
}

// exec is "docker compose exec SERVICE muster ARGS".
func (c container) exec(args ...string) *exec.Cmd {
	cmd := withEnv(c.host.Command(binary(c.t), args...))
	for name, value := range c.Environment {
		withEnv(cmd, name+"="+strings.ReplaceAll(value, c.Volumes[0].Target, c.volume))
	}
	return cmd
}

func (c container) up() *process { return start(c.t, c.exec(c.Command...)) }

func (c container) healthy() bool {
	require.Equal(c.t, []string{"CMD", "muster"}, c.Healthcheck.Test[:2], "the image has no shell and no other program")
	return run(c.t, c.exec(c.Healthcheck.Test[2:]...)).status == 0
}

func TestComposeMembersFormACluster(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	services := composeServices(t)
	names := slices.Sorted(maps.Keys(services))
	hosts := startHosts(t, append(slices.Clone(names), "outside")...)
	outside := hosts[len(names)]
	var containers []container
	for i, name := range names {
		containers = append(containers, container{services[name], t, hosts[i], t.TempDir()})
	}
	// A published port leads to the container's own address, not to its loopback.
	through := func(c container, args ...string) string {
		endpoint := "MUSTER_ENDPOINTS=" + c.host.IP + ":" + c.Ports[0].Target.String()
		return strings.TrimSpace(start(t, withEnv(outside.Command(binary(t), args...), endpoint)).succeed())
	}
	// Docker resolves a service's name only while its container runs.
	resolve := func(running ...container) {
		var lines strings.Builder
		for _, c := range running {
			lines.WriteString(c.host.IP + " " + c.Hostname + "\n")
		}
		for _, c := range containers {
			require.NoError(t, c.host.SetEtcHosts(lines.String()))
		}
	}
	waitHealthy := func(running ...container) {
		for _, c := range running {
			eventually(t, c.Hostname+" passes its health check", c.healthy)
		}
	}

	first := containers[0]
	resolve(first)
	members := []*process{first.up()}
	require.False(t, first.healthy(), "one member of three has no quorum")
	resolve(containers...)
	members = append(members, containers[1].up(), containers[2].up())
	waitHealthy(containers...)
	for _, writer := range containers {
		through(writer, "set", "writer", writer.Hostname)
		for _, reader := range containers {
			require.Equal(t, writer.Hostname, through(reader, "get", "writer"))
		}
	}

	members[0].Signal(syscall.SIGTERM)
	members[0].succeed()
	require.False(t, first.healthy(), "the check must ask this member, not the others")
	require.Equal(t, "1", through(containers[1], "add", "restarts", "1"))
	members[0] = first.up()
	waitHealthy(containers...)
	require.Equal(t, "1", through(first, "get", "restarts"))

	// With every member gone, only the volumes can remember.
	for _, member := range members {
		member.Kill()
	}
	for _, c := range containers {
		c.up()
	}
	waitHealthy(containers...)
	require.Equal(t, "2", through(first, "add", "restarts", "1"))
}
