package cli

import (
	"bytes"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/cli/clikit"
	"github.com/muster/muster/internal/testkit/membertest"
)

func TestUsersAndRoles(t *testing.T) {
	t.Setenv("MUSTER_ENDPOINTS", membertest.Start(t, 1).Endpoints()[0])
	expect := func(status int, stdin, line string) string {
		t.Helper()
		var printed bytes.Buffer
		require.Equal(t, status, Main(t.Context(), append(strings.Fields(line), "--timeout=1m"),
			strings.NewReader(stdin), &printed, &printed), "%s: %s", line, &printed)
		return printed.String()
	}
	for line, complaint := range map[string]string{
		"auth enable": `add the user "root"`, "user add root": "--no-password",
		"user add root:hunter2":     "give only the name",
		"get k --user root:hunter2": "give only the name",
		"get k --password-file f":   "needs --user", "auth token": "--user",
		"role grant r delete a": "there is no permission", "role grant r jobs": "needs a team",
		"role grant r agent a": "takes no path",
	} {
		printed := expect(clikit.ExitBadInput, "", line)
		assert.Contains(t, printed, complaint)
		assert.NotContains(t, printed, "hunter2")
	}
	expect(clikit.ExitDone, "hunter2\r\n", "user add root --role root")
	for _, line := range []string{
		"role add r", "role grant r read a/", "role grant r readwrite a", "role grant r read k --exact",
		"role grant r write m --end p",
		"role grant r jobs a", "role grant r nodes", "role revoke r nodes",
		"user add u --no-password --role r", "auth enable",
	} {
		expect(clikit.ExitDone, "", line)
	}
	assert.Equal(t, "on\n", expect(clikit.ExitDone, "", "auth status"))
	assert.Contains(t, expect(clikit.ExitBadInput, "", "user list"), "MUSTER_USER")
	t.Setenv("MUSTER_PASSWORD", "hunter2")
	t.Setenv("MUSTER_TOKEN", expect(clikit.ExitDone, "", "auth token --user root"))
	assert.Equal(t, `ROLE  PERMISSION  ON
r     readwrite   a/*
r     read        the key k
r     write       from m to before p
r     jobs        team a
`, expect(clikit.ExitDone, "", "role list"))
	assert.JSONEq(t, `{"name":"u","has_password":false,"roles":["r"]}`,
		expect(clikit.ExitDone, "", "user show u --json"))
	expect(clikit.ExitDone, "", "user delete u")
	expect(clikit.ExitNo, "", "user show u")
}
