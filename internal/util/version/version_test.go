package version

import (
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestThePythonPackageHasTheSameVersion(t *testing.T) {
	project, err := os.ReadFile("../../../python/pyproject.toml")
	require.NoError(t, err)
	assert.Contains(t, string(project), "\nversion = \""+Version+"\"\n")
}

func TestABuildNamesItsSourceWhereKnown(t *testing.T) {
	build := Build{Version: "1.2.3", Go: "go1.26.8", Platform: "linux/arm64"}
	assert.Equal(t, "1.2.3 (go1.26.8, linux/arm64)", build.String())
	build.Commit = "0123456789abcdef0123456789abcdef01234567"
	assert.Equal(t, "1.2.3 (commit 0123456789ab, go1.26.8, linux/arm64)", build.String())
	build.Modified = true
	assert.Equal(t, "1.2.3 (commit 0123456789ab, modified, go1.26.8, linux/arm64)", build.String())
}
